"""Take up a run that is stored: keep its columns, and decide whether its shards may stay.

Their model, input and options are known to match. But an earlier release may have read other
columns or scored some rows wrongly, and calibrating again gives other int8 weights.
"""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.bundles.legacy import former_start_and_ends
from fastcloze.engine.model import Model
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import OUT, OVERWRITE, FastclozeError, log
from fastcloze.models.weights import Weights
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import Footer, differences, holds_another_run, read_footer, shard_paths
from fastcloze.tables.read.columns import column_of
from fastcloze.tables.read.source import Source
from fastcloze.tables.write import single

RULES = 4  # Raised when a correction changes the score or the notes of some rows.


def as_begun(out: AnyPath, task: Task, source: Source, run: Footer) -> tuple[Task, Source]:
    """Give the task and the input whose columns are those of the shards in `out`."""
    is_one_file = single.is_single_file(out)
    paths = [out, *shard_paths(single.staging_folder(out))] if is_one_file else shard_paths(out)
    stored = next(filter(None, map(read_footer, paths)), None)
    if not stored or stored["command"] != run["command"]:
        return task, source
    options = run["options"]
    if options.get("entropy") and not (stored["options"].get("entropy") or task.among_models):
        log.warning(
            f"This run was begun without entropy_bits. Add {OVERWRITE} to have that column."
        )
        task = replace(task, surprisal_only=True)  # type: ignore[call-arg]
        run = run | {"options": options | {"entropy": False}}
    if differences(stored, run) or stored.get("input_columns") == source.columns_fingerprint:
        return task, source
    if "input_columns" in stored or not source.as_first_released:
        raise holds_another_run(out, "the input's partition keys or index")
    log.warning(
        f"{out} was begun without some of the input's columns or types, such as partition keys, "
        f"and keeps the columns that it began with. Add {OVERWRITE} to have them all."
    )
    return task, source.as_first_released()


def require_same_rules(
    out: AnyPath, stored: list[Footer], run: Footer, model: Model, task: Task, source: Source
) -> None:
    """Refuse shards whose scores would differ if they were computed now."""
    reason = _other_start(stored, run, model)
    if any(footer.get("rules", 1) < 3 for footer in stored):
        reason = reason or _corrected_in_rules_3(run, model, task, source)
    if any(footer.get("rules", 1) < 4 for footer in stored):
        reason = reason or _corrected_in_rules_4(run, model, task, source)
    if reason:
        raise FastclozeError(
            f"{out} holds scores that cannot stand beside new ones: {reason}. Choose another "
            f"{OUT}, or add {OVERWRITE} to compute them all again."
        )
    if any("rules" not in footer for footer in stored):
        log.warning(
            f"{out} has shards from the first release, which are kept. They lack the newer notes, "
            "such as unknown_context, and join a target that begins with a space to a letter "
            f"before the blank. Add {OVERWRITE} to compute all rows alike."
        )


def warn_of_other_arithmetic(
    out: AnyPath, stored: list[Footer], run: Footer, weights: Weights
) -> None:
    """Version 0.1 recorded no checksum, but none of its int8 weights were rotated."""
    unrecorded = None if weights.is_rotated else weights.checksum
    begun_with = {footer.get("weights_checksum", unrecorded) for footer in stored}
    if weights.is_int8 and begun_with - {weights.checksum}:
        log.warning(
            f"{out} was begun with other int8 weights, from another calibration. Both are close to "
            "fp32, but each has its own small errors, so equal rows may differ between the old "
            f"shards and the new. Add {OVERWRITE} to compute all rows alike."
        )
    elif any(("kernels" in footer) != ("kernels" in run) for footer in stored):
        log.warning(
            f"{out} was begun {'without' if 'kernels' in run else 'with'} the compiled kernels, "
            "which round int8 in another way. Both ways are close to fp32, but equal rows may "
            f"differ between the old shards and the new. Add {OVERWRITE} to compute all rows alike."
        )


def _other_start(stored: list[Footer], run: Footer, model: Model) -> str | None:
    if run["model_kind"] != "causal" or run["start_token"] is None:
        return None
    former = model.encoder.written(former_start_and_ends(model.bundle)[0])
    others = {footer.get("start_token", former) for footer in stored} - {run["start_token"]}
    if not others:
        return None
    return f"their start token was {others.pop()!r}, and it is now {run['start_token']!r}"


def _corrected_in_rules_3(run: Footer, model: Model, task: Task, source: Source) -> str | None:
    encoder, bundle, options = model.encoder, model.bundle, run["options"]
    columns = [column.name for column in task.columns()]
    if options.get("correct_boundaries"):
        marked = {i for token, i in encoder.tokenizer.get_vocab().items() if token[:1] in "Ġ▁"}
        if marked != set(encoder.begins_with_a_space.nonzero()[0]):
            return "their word boundaries missed some of the tokens that begin with a space"
        if former_start_and_ends(bundle)[1] != encoder.special.ends:
            return "their word boundaries took other tokens for the end of a text"
        if _holds(source, columns, "  "):
            return "their word boundaries gave only one space of several to the word that follows"
    targets = [options.get("target_column") or "target", *(options.get("option_column") or [])]
    targets.append(options.get("options_column"))
    targets = [name for name in targets if name in columns]
    pattern = r"^\s*[\n\r\t]\s*\S" + r"|[\n\r]\s*$" * (run["model_kind"] == "causal")
    if encoder.keeps_spaces and _holds(source, targets, pattern):
        return "a line break or a tab at the edge of a target was not scored as it is written"
    return None


def _corrected_in_rules_4(run: Footer, model: Model, task: Task, source: Source) -> str | None:
    options, blank = run["options"], r"(___|\[MASK\]|<mask>)"
    columns = [column.name for column in task.columns() if column.kind == "text"]
    is_predict = run["command"] == "predict"
    if is_predict and _holds(source, columns, rf"[^\s_]{blank}|[^\x00-\x7f]|['`]$"):
        return "they put a space before a blank that touches its text, or ended some words wrongly"
    touching = rf"[\pL\pN]{blank}|{blank}[\pL\pN]"
    is_masked_blank = run["model_kind"] == "masked" and (options.get("no_target") or is_predict)
    if is_masked_blank and _holds(source, columns, touching):
        return "a stand-in word changed the tokens beside a blank"
    start = re.escape(run["start_token"] or "<s>")
    if options.get("by") and _holds(source, columns, rf"^\s*{start}\s*$|\S\s*(</s>|\[SEP\])\s*$"):
        return "a written start or end token in a cell changed a word's score"
    opening_or_other = (
        r"""^\s*["'\pP]*["'\p{Pi}\p{Pf}]|["'\p{Ps}\p{Pi}\p{Pf}¿¡]\s*$|^[^\PP\x00-\x7f]"""
    )
    if options.get("attach_punctuation") and _holds(source, columns, opening_or_other):
        return "their texts had spaces beside opening marks and quote marks"
    return None


def _holds(source: Source, columns: list[str], pattern: str) -> bool:
    """Whether any text in these columns matches the pattern."""
    for table in source.tables() if columns else ():
        for cells in (column_of(table, name) for name in columns):
            texts = pc.list_flatten(cells) if pa.types.is_nested(cells.type) else cells
            if pc.any(pc.match_substring_regex(texts.cast(pa.large_string()), pattern)).as_py():
                return True
    return False
