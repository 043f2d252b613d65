"""Make a model's int8 weights, by running it on model-written text that ships with us."""

from collections import defaultdict
from importlib.resources import files

import numpy as np
from tokenizers import Tokenizer

from fastcloze.errors import log
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.body_variants import MatmulInputs
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.models.int8 import ActivationStatistics, choose_quantization, quantize_matrix
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import NamedTensors, Weights
from fastcloze.runtime.backends import Setup, backend_for
from fastcloze.runtime.device import Device

_TEXT = files("fastcloze.export") / "calibration.txt"
_TOKENS_PER_MASK = 7


def int8_tensors(
    architecture: Architecture,
    fp32: Weights,
    tokenizer: Tokenizer,
    special: SpecialTokens,
    n_threads: int,
) -> NamedTensors:
    """Yield the weights, in int8 for the layers' matrices and for a causal model's decoder."""
    log.info("Calibrating int8 for this model. That is done once.")
    by_length = defaultdict(list)
    for line in _TEXT.read_text("utf-8").splitlines():
        ids = tokenizer.encode(line, add_special_tokens=False).ids
        ids = _shortened([*special.before, *ids, *special.after], architecture.sizes.max_tokens)
        by_length[len(ids)].append(ids)
    batches = [_batch(sequences, special.mask) for sequences in by_length.values()]

    replaced = set()
    measured = _activation_statistics(architecture, fp32, batches, n_threads)
    for readers, statistics in measured.items():
        matrices = {name: _matrix(architecture, fp32, name) for name in readers.split()}
        parameters = choose_quantization(statistics, list(matrices.values()))
        for name, matrix in matrices.items():
            for part, tensor in quantize_matrix(matrix, parameters, statistics).items():
                yield f"{name}.{part}", tensor
            if special.mask is not None or name == "decoder":  # The rest serve `FirstTokens`.
                replaced.add(f"{name}.weight")
    yield from ((name, fp32.read(name)) for name in fp32.slots if name not in replaced)


def _shortened(ids: list[int], length: int) -> list[int]:
    """The last two tokens stay, because a model leans on the full stop and the closing token."""
    return ids if len(ids) <= length else ids[: length - 2] + ids[-2:]


def _batch(sequences: list[list[int]], mask: int | None) -> Batch:
    """A causal model is read at all but the first token, and a masked one at a few masks."""
    ids = np.array(sequences, np.int32)
    index = np.arange(ids.size).reshape(ids.shape)[:, 1 : None if mask is None else -1].ravel()
    if mask is not None:
        count = -(-len(index) // _TOKENS_PER_MASK)
        index = np.sort(np.random.default_rng(ids.shape).choice(index, count, replace=False))
        ids.flat[index] = mask
    return Batch(ids, index, np.ones_like(index), np.zeros_like(index))


def _activation_statistics(
    architecture: Architecture, fp32: Weights, batches: list[Batch], n_threads: int
) -> dict[str, ActivationStatistics]:
    """Measure each matmul's input. A causal model's first token runs in fp32, and is left out."""
    graph = MatmulInputs(architecture, fp32, Outputs(log_prob=True))
    session = backend_for(Setup(Device(), EXACT, n_threads)).open(graph)
    n_exact = int(architecture.objective == "causal")
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((3, 1)))  # Of 1, x and x squared.
    for batch in batches:
        for readers, x in session.run(graph.feed(batch)).items():
            x = x[:, n_exact:].reshape(-1, x.shape[-1]) if x.ndim == 3 else x
            powers = np.full(x.shape[1], len(x)), x.sum(axis=0), np.einsum("ij,ij->j", x, x)
            sums[readers] = sums[readers] + powers
    found = {}
    for readers, (count, total, squares) in sums.items():
        mean = total / count
        variance = np.maximum(squares / count - mean**2, 0)
        found[readers] = ActivationStatistics(mean.astype("f4"), variance)
    return found


def _matrix(architecture: Architecture, fp32: Weights, name: str) -> np.ndarray:
    """Read a matrix as [inputs, outputs]. The decoder loses its mean row, which no score needs."""
    matrix = fp32.read(f"{name}.weight")
    if name != "decoder":
        return matrix
    if not architecture.logit_cap:  # A cap would tell the difference.
        tokens = matrix[: architecture.sizes.vocabulary]
        tokens -= tokens.mean(axis=0, dtype=np.float64).astype(np.float32)
    return matrix.T
