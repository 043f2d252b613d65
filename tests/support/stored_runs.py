"""The commands whose results are in tests/stored/RELEASE/finished.

To record a release, export the two small checkpoints into its folder with that release, and run
this file there. A bundle records its checkpoint's whole path, so shorten `model` for the export.
"""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

MASKED, CAUSAL = "bert-bundle", "gpt2-bundle"
ROWS = "../inputs/rows.csv"
_WORDS = "../inputs/words.csv", "--text-column=word", "--by=item"
_OPTIONS = "--option-column=target", "--option-column=other", "--context-column=context"
COMMANDS = {
    "score": ["score", ROWS, "-m", MASKED, "--shard-rows=3"],
    "vectors.parquet": ["embed", ROWS, "-m", MASKED, "--word-column=target"],
    "prime": ["prime", "../inputs/stimuli.csv", "-m", MASKED, "--scenario=word"],
    "similarity": ["similarity", "../inputs/pairs.tsv", "-m", MASKED, "--layers=last"],
    "words-by": ["words", *_WORDS, "-m", CAUSAL],
    "choose": ["choose", ROWS, "-m", CAUSAL, *_OPTIONS],
    "per-token": ["words", ROWS, "-m", CAUSAL, "--per-token"],
    "models": ["score", ROWS, f"--models={MASKED},{CAUSAL}", "--shard-rows=3"],
}


def write_small_checkpoint(folder, kind):
    from tests.support import checkpoints

    with mock.patch.multiple(checkpoints, HIDDEN=32, WIDE=64, LAYERS=2):
        return checkpoints.write_checkpoint(folder, kind)


def rewrite_as_version_2(bundle, extras, warnings=(), **special):
    """Give a new bundle the manifest of an earlier release, for a model that no sample has."""
    from fastcloze.files import text_checksum

    record = json.loads((bundle / "bundle.json").read_text())
    del record["checksum"], record["warnings"]
    record |= {"format_version": 2, "cautions": list(warnings)}
    record["config"]["fastcloze"] |= extras
    record["special"] |= special
    record["checksum"] = text_checksum(json.dumps(record, sort_keys=True))
    (bundle / "bundle.json").write_text(json.dumps(record))


if __name__ == "__main__":
    for name, command in COMMANDS.items():
        if not (out := Path("finished", name)).exists():
            subprocess.run([sys.executable, "-m", "fastcloze", *command, "--out", out])
    for figure in [*Path("finished").rglob("*.png"), *Path("finished").rglob("*.svg")]:
        figure.unlink()
