"""Options that several commands share, declared once as groups."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastcloze.choices import DEFAULT_MODEL, Combine, MultiPiece, Precision

if TYPE_CHECKING:
    from fastcloze.engine.core import Core
    from fastcloze.engine.read.options import ReadOptions


def _in(panel: str) -> Callable[..., Any]:
    return functools.partial(Option, rich_help_panel=panel)


_device, _output, _input = _in("Device"), _in("Output"), _in("Reading text files and workbooks")

MODEL_HELP = "A hub name, a checkpoint folder or a bundle."
LAYERS_HELP = "last, lastN, all, 9-12 or 0,8,12. Layer 0 is the embeddings."
TextColumn = Annotated[str, Option(help="The column with the text.")]
CombineOption = Annotated[Combine | None, Option(help="Make one vector of the layers.")]
Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Tables: files, folders, patterns or s3://.")
]
ModelOption = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the export run code that comes with the model.")
]
MultiPieceOption = Annotated[MultiPiece, Option(help="How to mask a target of several pieces.")]
TopK = Annotated[int | None, Option(min=1, help="Add the K most probable tokens.", metavar="K")]
SurprisalOnly = Annotated[
    bool, Option("--surprisal-only", help="Skip rank, the one-mask columns and their extra pass.")
]
ContextColumn = Annotated[str, Option(help="The column with the blank.")]
TargetColumn = Annotated[str, Option(help="The column with the word to score.")]
DeviceOption = Annotated[str, _device(help="auto, cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, _device(min=1, help="CPU threads. By default, all.")]
NoSelfCheck = Annotated[
    bool, _device("--no-self-check", help="Do not test the GPU against stored CPU results.")
]


@dataclass(frozen=True)
class Running:
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False
    device: DeviceOption = "auto"
    precision: Annotated[
        Precision | None, _device(help="By default fp16 on CUDA and fp32 on the CPU.")
    ] = None
    max_batch_tokens: Annotated[
        int | None, _device(min=1, help="By default 32,768 on CUDA and 2,048 on the CPU.")
    ] = None
    threads: Threads = None
    no_self_check: NoSelfCheck = False
    workers: Annotated[
        int | None, _device(min=1, help="Run on Ray: one worker for each GPU, or CPU workers.")
    ] = None
    ray_address: Annotated[str | None, _device(help="A Ray cluster: HOST:PORT, or auto.")] = None

    def engine(self, model: str = DEFAULT_MODEL) -> "Core":
        from fastcloze.engine.core import Core

        return Core(
            model,
            device=self.device,
            precision=self.precision,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
            max_batch_tokens=self.max_batch_tokens,
            threads=self.threads,
            self_check=not self.no_self_check,
            workers=self.workers,
            ray_address=self.ray_address,
            progress=True,
        )


ShardRows = Annotated[
    int | None, _output(min=1, help="By default 4,096 on the CPU and 131,072 on CUDA.")
]
Overwrite = Annotated[
    bool, _output("--overwrite", help="Replace an earlier run instead of resuming it.")
]
NoEscape = Annotated[
    bool, _output("--no-escape", help="In CSV and TSV, leave cells that look like formulas.")
]
StudyOut = Annotated[Path, _output("--out", "-o", help="The folder for tables and figures.")]


@dataclass(frozen=True)
class Writing:
    shard_rows: ShardRows = None
    overwrite: Overwrite = False
    no_escape: NoEscape = False


Out = Annotated[
    Path | None,
    _output("--out", "-o", help="A folder of shards, or one .parquet, .csv or .tsv file."),
]


@dataclass(frozen=True)
class Reading:
    encoding: Annotated[str | None, _input(help="Such as utf-8, utf-16 or cp1250.")] = None
    separator: Annotated[str | None, _input(help="A character, or comma, semicolon, tab.")] = None
    quote: Annotated[str | None, _input(help="A character, or none.")] = None
    skip_rows: Annotated[int | None, _input(min=0, help="Lines above the header.")] = None
    sheet: Annotated[str | None, _input(help="A workbook's sheet.")] = None

    def options(self) -> "ReadOptions":
        from fastcloze.engine.read.options import ReadOptions

        return ReadOptions(**vars(self))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter as its fields, and hand the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
