"""The options of the studies. The command line imports them, so this module stays light."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, get_args

from fastcloze.engine.options import LAYERS_HELP, AsWritten, MultiPieceOption
from fastcloze.options import About, Options, Repeatable

NEUTRAL_CONTEXT = "the last word of this sentence is [MASK] ."

DEFAULT_SPACY_MODEL = "en_core_web_lg"
SimilarityMethod = Literal["bert", "dce"]
_bert, _dce = (partial(About, panel=f"--method {name}") for name in get_args(SimilarityMethod))


@dataclass(frozen=True, kw_only=True)
class PrimeOptions(Options):
    target_column: Annotated[str, About("The column with the word to score.")] = "target"
    related_column: Annotated[str, About("The column with the related prime.")] = "related"
    unrelated_column: Annotated[str, About("The column with the other prime.")] = "unrelated"
    context_column: Annotated[
        str | None, About("By default context. Without one, only the neutral context is run.")
    ] = None
    human: Annotated[
        Repeatable, About("Correlate with people's effects. Repeatable.", "COLUMN")
    ] = ()
    scenario: Annotated[list[str] | None, About("Run only word or only sentence. Repeatable.")] = (
        None
    )
    template: Annotated[Repeatable, About("Add a scenario: 'I saw {prime}.'")] = ()
    by: Annotated[Repeatable, About("Also group by model, or your column.", "COLUMN")] = ()
    neutral: Annotated[str, About("The neutral context.")] = NEUTRAL_CONTEXT
    add_neutral: Annotated[bool, About("Do not add the neutral context where it is absent.")] = True
    multi_piece: MultiPieceOption = "l2r"
    as_written: AsWritten = False


@dataclass(frozen=True, kw_only=True)
class StimuliOptions(Options):
    seed: Annotated[int, About("The seed of the sample.", maximum=2**64 - 1)] = 0
    max_candidates: Annotated[
        int, About("Score at most this many sentences for a target.", minimum=1)
    ] = 200
    corpus_encoding: Annotated[str | None, About("The corpus's --encoding.")] = None
    as_written: AsWritten = False


@dataclass(frozen=True, kw_only=True)
class SimilarityOptions(Options):
    text_column: Annotated[Repeatable, About("Give one or two, for context1 and context2.")] = ()
    word_column: Annotated[Repeatable, About("The word to compare, as two texts spell it.")] = ()
    gold: Annotated[
        Repeatable, About("People's ratings. Give two for two contexts.", "COLUMN")
    ] = ()
    method: Annotated[
        SimilarityMethod, About("Where the vectors come from.", choices=get_args(SimilarityMethod))
    ] = "bert"
    submission: Annotated[bool, About("Also write the SemEval task's submission files.")] = False
    seed: Annotated[int, About("The seed of the bootstrap.", maximum=2**64 - 1)] = 0
    as_written: AsWritten = False
    layers: Annotated[list[str] | None, _bert(f"Sum these. Repeatable. {LAYERS_HELP}")] = None
    sweep: Annotated[bool, _bert("Add each single layer.")] = False
    from_shards: Annotated[
        Path | None, _bert("Use the shards of embed in DIR/context1 and DIR/context2.", "DIR")
    ] = None
    spacy_model: Annotated[str, _dce("The parser's name or folder.", spell=os.fspath)] = (
        DEFAULT_SPACY_MODEL
    )
    vectors: Annotated[Path | None, _dce("A word2vec or GloVe file.")] = None
    link_prepositions: Annotated[bool, _dce("Count words that a preposition links.")] = False
