"""The options of the similarity study."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, get_args

from fastcloze.engine.options import LAYERS_HELP
from fastcloze.errors import option
from fastcloze.options import About, Options, Several

DEFAULT_SPACY_MODEL = "en_core_web_lg"
SimilarityMethod = Literal["bert", "dce"]
_bert, _dce = (partial(About, panel=option("method", name)) for name in get_args(SimilarityMethod))


@dataclass(frozen=True, kw_only=True)
class SimilarityOptions(Options):
    text_column: Annotated[Several, About("Give one or two, for context1 and context2.")] = ()
    word_column: Annotated[Several, About("The word to compare, as two texts spell it.")] = ()
    gold: Annotated[Several, About("People's ratings. Give two for two contexts.", "COLUMN")] = ()
    method: Annotated[
        SimilarityMethod, About("Where the vectors come from.", choices=get_args(SimilarityMethod))
    ] = "bert"
    submission: Annotated[bool, About("Also write the SemEval task's submission files.")] = False
    seed: Annotated[int, About("The seed of the bootstrap.", minimum=0)] = 0
    layers: Annotated[list[str] | None, _bert(f"Sum these. Repeatable. {LAYERS_HELP}")] = None
    sweep: Annotated[bool, _bert("Add each single layer.")] = False
    from_shards: Annotated[
        Path | None, _bert("Use the shards of embed in DIR/context1 and DIR/context2.", "DIR")
    ] = None
    spacy_model: Annotated[str, _dce("The parser's name or folder.")] = DEFAULT_SPACY_MODEL
    vectors: Annotated[Path | None, _dce("A word2vec or GloVe file.")] = None
    link_prepositions: Annotated[bool, _dce("Count words that a preposition links.")] = False
