"""The options of the priming study, and of building its stimuli."""

from dataclasses import dataclass
from typing import Annotated

from fastcloze.engine.options import MultiPieceOption
from fastcloze.options import About, Options, Several

NEUTRAL_CONTEXT = "the last word of this sentence is [MASK] ."


@dataclass(frozen=True, kw_only=True)
class PrimeOptions(Options):
    target_column: Annotated[str, About("The column with the word to score.")] = "target"
    related_column: Annotated[str, About("The column with the related prime.")] = "related"
    unrelated_column: Annotated[str, About("The column with the other prime.")] = "unrelated"
    context_column: Annotated[
        str | None, About("By default context. Without one, only the neutral context is run.")
    ] = None
    human: Annotated[Several, About("Correlate with people's effects. Repeatable.", "COLUMN")] = ()
    scenario: Annotated[
        list[str] | None, About("Run only word or only sentence. Repeatable.", keyword="scenarios")
    ] = None
    template: Annotated[
        Several, About("Add a scenario: 'I saw {prime}.'", keyword="templates")
    ] = ()
    by: Annotated[Several, About("Also group by model, or your column.", "COLUMN")] = ()
    neutral: Annotated[str, About("The neutral context.")] = NEUTRAL_CONTEXT
    add_neutral: Annotated[bool, About("Do not add the neutral context where it is absent.")] = True
    multi_piece: MultiPieceOption = "l2r"


@dataclass(frozen=True, kw_only=True)
class StimuliOptions(Options):
    seed: Annotated[int, About("The seed of the sample.", minimum=0)] = 0
    max_candidates: Annotated[
        int, About("Score at most this many sentences for a target.", minimum=1)
    ] = 200
    corpus_encoding: Annotated[str | None, About("The corpus's --encoding.")] = None
