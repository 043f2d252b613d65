"""The command that looks at an input before a long run."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

from fastcloze import errors
from fastcloze.cli.display import print_table, visible
from fastcloze.cli.options import (
    InputsOrText,
    ModelFlag,
    ModelsFlag,
    Out,
    TextFlag,
    given_rows,
    is_given,
    models_of,
    with_groups,
)
from fastcloze.engine.options import (
    ChoiceOptions,
    EmbedOptions,
    EngineConfig,
    PredictOptions,
    ScoreOptions,
    TaskOptions,
    WordsOptions,
)
from fastcloze.errors import FastclozeError
from fastcloze.options import Fields, Writing, described_fields
from fastcloze.tables.read.options import ReadOptions

if TYPE_CHECKING:
    from fastcloze.engine.tasks.check import Findings

_SHOWN_TARGETS, _SHOWN_CHARACTERS = 15, 60

_COMMANDS: dict[str, Any] = {"score": ScoreOptions, "embed": EmbedOptions}
_COMMANDS |= {"words": WordsOptions, "predict": PredictOptions, "choose": ChoiceOptions}
_FIELDS = {name: described_fields(options) for name, options in _COMMANDS.items()}
_Name: Any = Literal[tuple(_COMMANDS)]


def _commands_with(name: str) -> list[str]:
    return [c for c in _FIELDS if name in _FIELDS[c]]


def _every_task_option() -> Fields:
    """Return the fields of every command that can be checked, each in a panel of its commands."""
    fields: Fields = {}
    for of_command in _FIELDS.values():
        for name, (kind, about, default) in of_command.items():
            panel = f"--for {' or '.join(_commands_with(name))}"
            fields.setdefault(name, (kind, replace(about, panel=panel), default))
    kind, about, _ = fields["context_column"]  # choose takes several.
    return fields | {"context_column": (kind, replace(about, is_repeatable=True), None)}


@partial(with_groups, options=_every_task_option())
def check(
    context: Context,
    inputs: InputsOrText = None,
    *,
    text: TextFlag = None,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    command: Annotated[_Name, Option("--for", help="The command to check it for.")] = "score",
    options: dict[str, Any],
    out: Out = None,
    writing: Writing,
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Show what would stop a run, statuses, notes and lengths, with the tokenizer alone.

    It takes the options of the command that it checks. Those for output and devices do nothing.
    """
    from fastcloze.engine.tasks import check as checking
    from fastcloze.engine.tasks.commands import open_task
    from fastcloze.export.cache import ModelSource
    from fastcloze.text.status import advise, nothing_scored
    from fastcloze.text.tokens import Encoder

    given = {name: options[name] for name in options if is_given(context, name)}
    chosen = _options(command, given)
    task, source = open_task(chosen, given_rows(inputs, text, chosen), reading)
    doubts, tokenizers, unusable = task.doubts(source), [], []
    for name in models_of(model, models, config).names:
        checkpoint = ModelSource(name, config.revision, trust_remote_code=config.trust_remote_code)
        encoder = Encoder(*checkpoint.vocabulary())
        findings = checking.check(task, source, encoder)
        print(visible(f"{source.n_rows:,} input rows, for {task.command} with {name}."), end="\n\n")
        # A causal model's sequences are packed trees, whose lengths say nothing about the texts.
        _print(findings, encoder.sizes.max_tokens if encoder.objective == "masked" else None)
        advise(findings.statuses)
        tokenizers.append(encoder.tokenizer)
        if not findings.statuses["ok"]:
            unusable.append(findings.statuses)
    doubts.refuse(*tokenizers)
    if unusable:
        raise nothing_scored(unusable[0], task.hint)


def _options(command: str, given: dict[str, Any]) -> TaskOptions:
    """Return the command's options, with its own defaults for those that are not given."""
    for name, value in given.items():
        if command not in (owners := _commands_with(name)):
            flag = errors.Option(name, False if value is False else None)
            raise FastclozeError(
                f"{command} has no option {flag}.", f"Drop it, or give --for {' or '.join(owners)}."
            )
    if "context_column" in given and command != "choose":
        given["context_column"] = given["context_column"][-1]
    return _COMMANDS[command](**given)


def _print(findings: "Findings", max_tokens: int | None) -> None:
    def show(names: list[str], rows: list[tuple[object, ...]]) -> None:
        if rows:
            print_table(dict(zip(names, zip(*rows, strict=True), strict=True)))
            print()

    def brief(text: str | None) -> str | None:
        return text and text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)

    notes = [(f"ok, {note}", count) for note, count in findings.notes.most_common()]
    show(["status", "rows"], [*findings.statuses.most_common(), *notes])
    examples = [row for rows in findings.examples.values() for row in rows]
    show(
        ["example of", "row", "text", "target"],
        [(row["why"], row["row"], brief(row["text"]), brief(row["word"])) for row in examples],
    )
    commonest = findings.several_pieces.most_common(_SHOWN_TARGETS)
    show(
        ["target of several pieces", "pieces", "rows"],
        [(brief(word), n_pieces, count) for (word, n_pieces), count in commonest],
    )
    if n_targets := findings.n_pieces.total():
        print(f"Targets of several pieces: {n_targets - findings.n_pieces[1]:,} of {n_targets:,}.")
    if findings.lengths:
        low, middle, most, high = map(findings.length_at, (0, 0.5, 0.95, 1))
        n_tokens = sum(length * count for length, count in findings.lengths.items())
        print(f"To run: about {findings.lengths.total():,} sequences and {n_tokens:,} tokens.")
    if findings.lengths and max_tokens:
        print(f"Lengths: {low:,} to {high:,} tokens, median {middle:,}, 95% within {most:,}.")
        print(f"The model takes {max_tokens:,}.")
