"""What a benchmark is asked to measure."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Any, Literal, get_args

from fastcloze.engine.options import DeviceName, EngineConfig, Revision, SelfCheck, Threads
from fastcloze.errors import Option, require_choice
from fastcloze.models.precisions import PRECISIONS
from fastcloze.options import DEFAULT_MODEL, GPU_TUNINGS, About, Options

WorkloadName = Literal["cloze", "targets", "vectors", "mixed", "text", "completions"]
DEFAULT_TUNING = "default"
_WITH_ITS_HEAD = {"compared-ranks": "summed-entropy,compared-ranks"}  # Only the plain head sorts.


def _repeatable(what: str, names: Any) -> About:
    return About(f"{what} {', '.join(names)}. Repeat it to time several.", "NAME")


@dataclass(frozen=True, kw_only=True)
class Plan(Options):
    model: str = DEFAULT_MODEL
    revision: Revision = None
    device: DeviceName = "auto"
    threads: Threads = None
    self_check: SelfCheck = True
    random_weights: Annotated[bool, About("Use the model's shape, and download nothing.")] = False
    workload: Annotated[list[str] | None, _repeatable("Time", get_args(WorkloadName))] = None
    precision: Annotated[list[str] | None, _repeatable("Run in", PRECISIONS)] = None
    max_batch_tokens: Annotated[list[int] | None, About("A batch's size. Repeatable.")] = None
    gpu_tuning: Annotated[
        list[str] | None, _repeatable("Time default, or a list with commas of", GPU_TUNINGS)
    ] = None
    sweep_gpu: Annotated[bool, About("Time the default, and each --gpu-tuning by itself.")] = False
    peers: Annotated[bool, About("Also time the other tools that are installed.")] = False
    seconds: Annotated[
        float, About("About how long one timing takes.", minimum=0.01, maximum=3600)
    ] = 3
    rows: Annotated[
        int | None, About("Time this many rows instead.", minimum=1, maximum=10_000_000)
    ] = None
    repeats: Annotated[
        int, About("How many timings follow the warm-up.", minimum=1, maximum=1000)
    ] = 3
    seed: Annotated[int, About("The seed of the built-in workloads.", maximum=2**64 - 1)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.workload or []:
            require_choice(Option("workload"), name, get_args(WorkloadName))
        self.settings()  # They refuse an unknown precision, size or tuning.

    def settings(self) -> list[EngineConfig]:
        """Give an engine's options for each column of the table."""
        named = [DEFAULT_TUNING, *GPU_TUNINGS] if self.sweep_gpu else []
        named = [_WITH_ITS_HEAD.get(name, name) for name in named] + (self.gpu_tuning or [])
        tunings = [None if name == DEFAULT_TUNING else name for name in named]
        choices: list[Any] = [self.precision, self.max_batch_tokens, tunings]
        shared = EngineConfig(
            revision=None if self.random_weights else self.revision,
            threads=self.threads,
            self_check=self.checks_itself,
        )
        return [
            replace(shared, precision=precision, max_batch_tokens=tokens, gpu_tuning=tuning)
            for precision, tokens, tuning in dict.fromkeys(product(*(c or [None] for c in choices)))
        ]

    @property
    def checks_itself(self) -> bool:
        """The limits on error are for real models. With random weights it is only reported."""
        return self.self_check and not self.random_weights
