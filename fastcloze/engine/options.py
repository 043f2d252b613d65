"""The options of the engine and of each command. The command line makes its flags from them."""

import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, get_args

from fastcloze.errors import Option, OptionError, refuse_beside, require_choice
from fastcloze.files import text_checksum
from fastcloze.models.precisions import PRECISIONS
from fastcloze.options import (
    GPU_TUNINGS,
    About,
    Combine,
    MultiPiece,
    Options,
    Pool,
    Repeatable,
    SpanSource,
    VectorAt,
    as_list,
    whole,
)

LAYERS_HELP = "last, lastN, all, 9-12 or 0,8,12. Layer 0 is the embeddings."

_device, _causal = (partial(About, panel=panel) for panel in ("Device", "Causal models"))
_prompt, _column = (partial(About, panel=panel) for panel in ("Prompts", "More columns"))
_TextColumn = Annotated[str, About("The column with the text.")]
_Segments = Annotated[
    bool, About("An inner [SEP] or </s> joins a pair of texts, as the tokenizer would.")
]
_Window = Annotated[
    int | None,
    _causal("Tokens seen at once. By default the model's limit, up to 2,048.", minimum=1),
]
MultiPieceOption = Annotated[
    MultiPiece, About("How to mask a target of several pieces.", choices=get_args(MultiPiece))
]
_ContextTemplate = Annotated[
    str | None,
    About("Make the context from columns, as in '{first} {second} ___.'", metavar="TEMPLATE"),
]
_Combine = Annotated[
    Combine | None, _column("Make one vector of the layers.", choices=get_args(Combine))
]
_Pool = Annotated[Pool, _column("How to pool a word's pieces.", choices=get_args(Pool))]
Revision = Annotated[str | None, About("A hub model's branch, tag or commit.")]
AsWritten = Annotated[
    bool, About("Score the text literally: do not join, clean or doubt it. See docs/text.md.")
]
DeviceName = Annotated[str, _device("auto, cpu, cuda or cuda:N.")]
Threads = Annotated[
    int | None, _device("CPU threads. By default, all that are allotted.", minimum=1, maximum=1024)
]
SelfCheck = Annotated[
    bool,
    _device("Do not test the model against fp32 results. The CPU's default is still measured."),
]
Layers = str | int | Iterable[int]
Numbers = str | float | Iterable[float]


def layer_spec(layers: Layers) -> str:
    """Spell a number or a list of them, which Python users may give, as the command line does."""
    listed = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    return ",".join(str(whole(layer)) for layer in listed).replace(" ", "").lower()


def _one_or_several(given: object) -> object:
    names = as_list(given)
    return names if len(names) > 1 else next(iter(names), None)


def _layers(purpose: str) -> About:
    return _column(f"{purpose} {LAYERS_HELP}".strip(), "SPEC", spell=layer_spec)


def _listed(name: str, purpose: str, least: float) -> About:
    spell = partial(_numbers, name, least)
    return _column(f"{purpose} From {least} to 100.", "NUMBERS", spell=spell)


def _numbers(name: str, least: float, given: Numbers) -> list[float] | None:
    """Return "1.5,2" as [1.5, 2.0]. Python users may also give a number, or a list of them."""
    parts = given.split(",") if isinstance(given, str) else given
    try:
        numbers = [float(part) for part in (parts if isinstance(parts, Iterable) else [parts])]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if not all(least <= number <= 100 for number in numbers):
        problem = f"takes numbers from {least} to 100, not {given!r}."
        raise OptionError(Option(name), problem, "Write them as in 0.5,2.")
    return list(dict.fromkeys(numbers)) or None


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Options):
    """Which version of a model runs, where, and how."""

    revision: Revision = None
    trust_remote_code: Annotated[bool, About("Allow the code that comes with a model to run.")] = (
        False
    )
    device: DeviceName = "auto"
    precision: Annotated[
        str | None,
        _device(
            "By default fp16 on CUDA and int16 on the CPU, or that of a run that resumes. fp32 is "
            "exact.",
            choices=PRECISIONS,
        ),
    ] = None
    max_batch_tokens: Annotated[
        int | None, _device("By default 32,768 on CUDA, and up to 2,048 on the CPU.", minimum=1)
    ] = None
    threads: Threads = None
    gpu_tuning: Annotated[
        str | None, _device(f"Any of {', '.join(GPU_TUNINGS)}, with commas. bench compares them.")
    ] = None
    self_check: SelfCheck = True
    workers: Annotated[
        int | None,
        _device("Run on Ray: one worker for each GPU, or CPU workers.", minimum=1, maximum=10_000),
    ] = None
    ray_address: Annotated[str | None, _device("A Ray cluster: HOST:PORT, or auto.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in sorted(self.tunings):
            require_choice(Option("gpu_tuning"), name, GPU_TUNINGS)
        if {"flash", "efficient"} <= self.tunings:
            raise OptionError(Option("gpu_tuning"), "takes flash or efficient, not both.")

    @property
    def tunings(self) -> frozenset[str]:
        return frozenset(str(self.gpu_tuning or "").replace(",", " ").split())


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """A task's options are stored in its shards, and must match for a run to resume."""

    as_written: AsWritten = False
    bos: Annotated[bool, _causal("Do not put the start token first.")] = True
    leading_space: Annotated[bool, _causal("Put a space before each text's first word.")] = False

    @property
    def has_start_token(self) -> bool:
        return self.bos

    def stored(self) -> dict[str, object]:
        """Return the options as a footer has them. An option that a footer lacks counts as off.

        So that stored runs still match, a new option's default must be stored as None or False.
        A switch that is turned off is stored as its opposite, such as `no_bos`.
        """
        stored = asdict(self)
        for field in fields(self):
            if field.default is True or (field.default is None and stored[field.name] is False):
                stored[f"no_{field.name}"] = not stored.pop(field.name)
        return stored


@dataclass(frozen=True, kw_only=True)
class PromptOptions(TaskOptions):
    prefix: Annotated[
        str | None,
        _prompt("Unscored text that the model sees first, as in 'Q: {question} A: '.", "TEMPLATE"),
    ] = None
    chat: Annotated[
        bool, _prompt("The prefix is the user's turn in a chat, and the text is the answer.")
    ] = False
    chat_date: str | None = None  # Some chat templates write the date. A run keeps to its first.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chat and not self.prefix:
            raise OptionError(
                Option("chat", True), f"needs {Option('prefix')}, for the user's turn."
            )
        if self.chat and not self.bos:
            problem = f"has no meaning with {Option('chat', True)}, whose template decides that."
            raise OptionError(Option("bos", False), problem, "Drop it.")
        if self.prefix and self.leading_space and not self.chat:
            problem = f"has no meaning with {Option('prefix')}."
            raise OptionError(
                Option("leading_space", True), problem, "End the prefix with a space."
            )

    @property
    def has_start_token(self) -> bool:
        return self.bos and not self.chat

    def stored(self) -> dict[str, object]:
        return {name: value for name, value in super().stored().items() if name != "chat_date"}


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(PromptOptions):
    multi_piece: MultiPieceOption = "l2r"
    top_k: Annotated[
        int | None, _column("Add the K most probable tokens.", metavar="K", minimum=1)
    ] = None
    surprisal_only: Annotated[
        bool, _column("Skip the rank, the top token, the entropy, and the pass that they may need.")
    ] = False
    segments: _Segments = False
    correct_boundaries: Annotated[
        bool, _causal("Add a surprisal that also counts the probability that the word ends there.")
    ] = False
    window: _Window = None
    lens: Annotated[str | None, _layers("Add the surprisal that each of these layers gives.")] = (
        None
    )
    temperature: Annotated[
        list[float] | None,
        _listed(
            "temperature", "Add the surprisal at each of these temperatures, as in 1.5,2.5.", 0.1
        ),
    ] = None
    renyi: Annotated[
        list[float] | None,
        _listed("renyi", "Add the Rényi entropy of each of these orders, as in 0.5,2.", 0.01),
    ] = None
    context_words: Annotated[
        int | None,
        About(
            "Let the model see only N words before a target, and a masked one N after.",
            "N",
            minimum=1,
        ),
    ] = None
    layers: Annotated[str | None, _layers("Add the vectors of these layers.")] = None
    combine: _Combine = None
    pool: _Pool = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(0 < abs(order - 1) < 0.0099 for order in self.renyi or ()):
            problem = "cannot be computed well between 0.99 and 1.01."
            raise OptionError(Option("renyi"), problem, "Give 1, which is Shannon's entropy.")
        if self.layers is None and (self.combine is not None or self.pool != "mean"):
            named = Option("combine" if self.combine else "pool")
            raise OptionError(named, f"needs {Option('layers')}, to say which vectors to give.")

    def stored(self) -> dict[str, object]:
        return super().stored() | {"pool": None if self.pool == "mean" else self.pool}


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ScoringOptions):
    context_column: Annotated[str, About("The column with the blank.")] = "context"
    context_template: _ContextTemplate = None
    target_column: Annotated[str, About("The column with the word to score.")] = "target"
    target_pattern: Annotated[
        str | None,
        About("Contexts are whole sentences, and this pattern's group is the target.", "REGEX"),
    ] = None
    target: Annotated[bool, About("Score no target: give only the blank's distribution.")] = True
    vector_at: Annotated[
        VectorAt, _column("Whose vector --layers gives.", choices=get_args(VectorAt))
    ] = "blank"

    def __post_init__(self) -> None:
        if isinstance(self.target, str):
            hint = f"Name a column with {Option('target_column')}."
            raise OptionError(Option("target"), "must be True or False.", hint)
        super().__post_init__()

    def stored(self) -> dict[str, object]:
        return super().stored() | {"vector_at": None if self.vector_at == "blank" else "target"}


@dataclass(frozen=True, kw_only=True)
class WordsOptions(ScoringOptions):
    text_column: _TextColumn = "text"
    words_column: Annotated[
        str | None, About("Your own words: a list, or text split at | or white space.")
    ] = None
    word_pattern: Annotated[
        str | None, About("Your own words: each match is one.", metavar="REGEX")
    ] = None
    by: Annotated[
        list[str] | None,
        About(
            "Rows are words, and neighbours that agree in it are a text. Repeatable.",
            metavar="COLUMN",
            spell=lambda names: as_list(names) or None,
        ),
    ] = None
    one_text: Annotated[bool, About("Rows are words, and all of them are one text.")] = False
    join: Annotated[
        str | None, About("What joins the rows' words. By default, what a writer would put.")
    ] = None
    attach_punctuation: Annotated[
        bool | None,
        About("Leave out the spaces that a writer would. On by default, unless --join is given."),
    ] = None
    ignore: Annotated[
        str | None, About("Hide what this matches in a cell from the model.", metavar="REGEX")
    ] = None
    per_token: Annotated[bool, About("Give a row for each token.")] = False
    per_text: Annotated[bool, About("Give one score for each whole text instead.")] = False
    stride: Annotated[
        int | None,
        _causal("Tokens between a long text's windows. By default half of one.", minimum=1),
    ] = None

    @property
    def has_cells(self) -> bool:
        """Whether each row is a word or a region, and not a whole text."""
        return bool(self.by) or self.one_text

    def stored(self) -> dict[str, object]:
        stored = super().stored()
        del stored["per_text"]  # The footer's `command` has it.
        if self.has_cells:
            stored["join"] = [" " if self.join is None else self.join]  # "" would count as off.
            stored["no_attach_punctuation"] = (
                self.attach_punctuation is False or self.join == " "
            ) and not self.attach_punctuation
        if self.per_token:
            stored["entropy"] = not self.surprisal_only
        if self.per_token or self.per_text:
            stored["surprisal_only"] = False  # They have no ranks to leave out.
        return stored


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(TaskOptions):
    text_column: _TextColumn = "text"
    word_column: Annotated[str, About("The column with the word as it is spelled there.")] = "word"
    start_column: Annotated[str | None, About("The word's offset. By default start.")] = None
    end_column: Annotated[str | None, About("The offset past the word. By default end.")] = None
    spans: Annotated[
        SpanSource,
        About("What gives the word. auto tries each in this order.", choices=get_args(SpanSource)),
    ] = "auto"
    layers: Annotated[str, _layers("")] = "last"
    combine: _Combine = None
    pool: _Pool = "mean"
    segments: _Segments = False
    window: _Window = None


@dataclass(frozen=True, kw_only=True)
class PredictOptions(PromptOptions):
    top_k: Annotated[
        int, About("How many words to give for each context.", "K", minimum=1, maximum=1000)
    ] = 10
    context_column: Annotated[str, About("The column with the blank.")] = "context"
    context_template: _ContextTemplate = None
    window: _Window = None


@dataclass(frozen=True, kw_only=True)
class ChoiceOptions(PromptOptions):
    option_column: Annotated[Repeatable, About("A column with one option. Repeatable.")] = ()
    options_column: Annotated[
        str | None, About("A column with all of the options: a list, or text split at |.")
    ] = None
    options_file: Annotated[
        Path | None, About("One list of options for all rows, with one on each line.", "FILE")
    ] = None
    context_column: Annotated[
        str | None,
        About(
            "The options fill its blank. By default context. With none, or '', each is a text. Two "
            "or more are themselves the options.",
            spell=_one_or_several,
            is_repeatable=True,
        ),
    ] = None
    target_column: Annotated[
        str | None, About("In a choice among contexts, the text that is scored after each.")
    ] = None
    context_template: _ContextTemplate = None
    answer_column: Annotated[
        str | None,
        About("The right option's text. By default answer. With none, or '', the first is right."),
    ] = None
    by: Annotated[Repeatable, About("Group the summary by this column. Repeatable.", "COLUMN")] = ()
    whole_text: Annotated[
        bool | None,
        About(
            "Score the whole sentence. By default a causal model does, if words follow the blank."
        ),
    ] = None
    shared_tokens: Annotated[
        bool, About("Score only the tokens that two texts share, as CrowS-Pairs does.")
    ] = False
    per_token_mean: Annotated[
        bool, About("Compare the options' mean surprisal for a token, and not their sums.")
    ] = False
    multi_piece: MultiPieceOption = "l2r"
    listed: tuple[str, ...] = ()  # The lines of the options file, which a worker may not see.
    among_contexts: bool = False  # The option columns were given as context columns.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.context_column, str | None):  # A choice among contexts.
            several = Option("context_column")
            others = {
                name: getattr(self, name)
                for name in ("option_column", "options_column", "options_file")
            }
            refuse_beside(several, **others)
            if not self.target_column:
                problem = f"is given several times, so it needs {Option('target_column')}."
                raise OptionError(
                    several, problem, "That names the text that follows each context."
                )
            object.__setattr__(self, "option_column", self.context_column)
            object.__setattr__(self, "context_column", None)
            object.__setattr__(self, "among_contexts", True)
        if self.target_column and not self.among_contexts:
            raise OptionError(
                Option("target_column"),
                f"needs {Option('context_column')} twice or more, to choose among contexts.",
                f"For the column with the right option, use {Option('answer_column')}.",
            )
        if self.target_column:
            names = "context_template", "whole_text", "shared_tokens"
            refuse_beside(Option("target_column"), **{name: getattr(self, name) for name in names})

    @property
    def has_context(self) -> bool:
        return bool(self.context_column) or self.context_template is not None

    @property
    def has_answers(self) -> bool:
        """A file's options come in no order, so its first is not taken to be right."""
        return bool(self.answer_column) or not self.options_file

    def stored(self) -> dict[str, object]:
        """The options of the summary change no score, so runs that differ in them share shards."""
        stored = super().stored() | {"listed": self.listed and text_checksum(*self.listed)}
        for name in "answer_column", "by", "per_token_mean", "options_file", "among_contexts":
            del stored[name]
        return stored


def parse_layers(spec: str, top: int, name: str = "layers") -> tuple[int, ...]:
    """Return the layers that a specification names, in ascending order, each once."""
    layers: set[int] = set()
    for item in spec.split(","):
        if item == "all":
            low, high = 0, top
        elif match := re.fullmatch(r"last([1-9]\d{0,3})?", item):
            low, high = top + 1 - int(match[1] or 1), top
        elif match := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item):
            low, high = int(match[1]), int(match[2] or match[1])
        else:
            raise OptionError(
                Option(name), f"cannot be {spec!r}.", "Write last, last4, all, 9-12 or 0,8,12."
            )
        if not 0 <= low <= high <= top:
            raise OptionError(
                Option(name, item),
                "does not fit this model.",
                f"Give layers from 0 (the embeddings) to {top}, and ranges from low to high.",
            )
        layers.update(range(low, high + 1))
    return tuple(sorted(layers))
