"""Prepare a model that is to run in PyTorch. Its cache entry has all but its weights."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from fastcloze.export import with_pytorch
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.with_pytorch import CHECKED_LENGTHS, MismatchError
from fastcloze.models.architectures.in_pytorch import InPytorch, files_checksum, token_limit
from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import HELD_OUT_SCORES, PROBES
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Setup, pytorch
from fastcloze.runtime.backends.pytorch_model import Split
from fastcloze.runtime.device import Device
from fastcloze.runtime.network import Network
from fastcloze.runtime.self_check.probes import held_out_batches, probe_batches, write_probes


def prepare(
    checkpoint: Checkpoint,
    folder: Path,
    tokenizer: Tokenizer,
    special: SpecialTokens,
    n_threads: int,
) -> InPytorch:
    """Write the fp32 results that a GPU is checked against, and return the model's description."""
    tokens, mask, name = with_pytorch.sample_tokens(tokenizer), special.mask, checkpoint.name
    with with_pytorch.explained(checkpoint, "does not run in transformers"):
        model, limit = with_pytorch.load(checkpoint), token_limit(checkpoint.config, mask is None)
        modules = list(map(type, model.modules()))
        sizes = with_pytorch.measure(model, tokens, mask, limit, limit)
        if mask is None:
            with_pytorch.require_causal(name, model, tokens, sizes)
        if modules != list(map(type, model.modules())):  # As BigBird does.
            raise ValueError("a short row changes its layers, and so the scores of later rows")

        config = checkpoint.config | {"sizes": asdict(sizes), "objective": checkpoint.objective}
        config |= {"checkpoint": _files_of(checkpoint), "runs_own_code": _runs_own_code(checkpoint)}
        layers = tuple(range(sizes.n_layers + 1)) if sizes.n_layers else ()
        outputs = Outputs(log_prob=True, top_k=1, layers=layers)
        lengths = {min(length, sizes.max_tokens) for length in CHECKED_LENGTHS}
        network = _network(config | {"is_lean": False}, model, n_threads)
        with suppress(MismatchError), with_pytorch.explained(checkpoint, "cannot be split"):
            lean = _network(config | {"is_lean": True}, model, n_threads)
            with_pytorch.compare(
                name, model, partial(lean.run, outputs=outputs), tokens, mask, lengths
            )
            network = lean

        probes, held_out = (
            make(tokenizer, special, sizes) for make in (probe_batches, held_out_batches)
        )
        write_probes(folder / PROBES, probes, (network.run(batch, outputs) for batch in probes))
        scores = (network.run(batch, Outputs(log_prob=True)) for batch in held_out)
        write_probes(folder / HELD_OUT_SCORES, held_out, scores)
    return InPytorch(network.architecture.config)


def _runs_own_code(checkpoint: Checkpoint) -> bool:
    return checkpoint.trust_remote_code and bool(checkpoint.stated_config.get("auto_map"))


def _files_of(checkpoint: Checkpoint) -> dict[str, Any]:
    folder = checkpoint.whole_folder()
    paths = [folder / "config.json", *checkpoint.weight_files, *sorted(folder.glob("*.index.json"))]
    paths += sorted(folder.glob("*.py")) if _runs_own_code(checkpoint) else []
    names = [path.relative_to(folder).as_posix() for path in paths]
    return {"folder": str(folder), "files": names, "checksum": files_checksum(paths)}


def _network(config: dict[str, Any], model: Any, n_threads: int) -> Network:
    setup, split = (
        Setup(Device(), EXACT, n_threads),
        Split(model, config["objective"], is_lean=config["is_lean"]),
    )
    weights = Weights(Path(config["checkpoint"]["folder"], "config.json"), EXACT.name, "", {})
    return Network(InPytorch(config), weights, setup, pytorch.Backend(setup, split))
