"""On Windows, NumPy 1 makes int32 where other systems make int64."""

import numpy as np
import pytest

from fastcloze import Engine
from fastcloze.runtime.backends.onnx_cpu import Session
from tests.support.helpers import assert_same_rows, cloze_rows


@pytest.mark.parametrize("kind", ["modernbert", "gpt2"])
def test_a_session_takes_int32_for_int64(checkpoint, monkeypatch, kind):
    engine = Engine(checkpoint(kind), device="cpu", precision="fp32")  # Windows has no kernels.
    rows, run = cloze_rows(6), Session.run
    expected, downcast = engine.score(rows, layers="last"), set()

    def as_on_windows(session, feed):
        wide = {name for name, array in feed.items() if array.dtype == np.int64}
        downcast.update(wide)
        return run(session, feed | {name: feed[name].astype(np.int32) for name in wide})

    monkeypatch.setattr(Session, "run", as_on_windows)
    assert_same_rows(engine.score(rows, layers="last"), expected, 0)
    assert {"position_ids", "targets"} <= downcast
