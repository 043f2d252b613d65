"""The options of the priming study, and of building its stimuli."""

from dataclasses import dataclass
from typing import Annotated

from fastcloze.engine.options import MultiPieceOption
from fastcloze.options import About, Options

DEFAULT_MAX_CANDIDATES = 200
NEUTRAL_CONTEXT = "the last word of this sentence is [MASK] ."


@dataclass(frozen=True, kw_only=True)
class PrimeOptions(Options):
    target_column: Annotated[str, About("The column with the word to score.")] = "target"
    related_column: Annotated[str, About("The column with the related prime.")] = "related"
    unrelated_column: Annotated[str, About("The column with the other prime.")] = "unrelated"
    context_column: Annotated[
        str | None, About("By default context. Without one, only the neutral context is run.")
    ] = None
    human: Annotated[
        list[str] | None, About("Correlate with people's priming effects. Repeatable.", "COLUMN")
    ] = None
    scenario: Annotated[
        list[str] | None, About("Run only word or only sentence. Repeatable.", keyword="scenarios")
    ] = None
    template: Annotated[
        list[str] | None, About("Add a scenario, as in 'I saw {prime}.'", keyword="templates")
    ] = None
    by: Annotated[list[str] | None, About("Also group by model, or your column.", "COLUMN")] = None
    neutral: Annotated[str, About("The neutral context.")] = NEUTRAL_CONTEXT
    add_neutral: Annotated[bool, About("Do not add the neutral context where it is absent.")] = True
    multi_piece: MultiPieceOption = "l2r"


@dataclass(frozen=True, kw_only=True)
class StimuliOptions(Options):
    seed: Annotated[int, About("The seed of the sample.", minimum=0)] = 0
    max_candidates: Annotated[
        int, About("Score at most this many sentences for a target.", minimum=1)
    ] = DEFAULT_MAX_CANDIDATES
    corpus_encoding: Annotated[str | None, About("The corpus's --encoding.")] = None
