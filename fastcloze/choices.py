"""Defaults and the values that options take. The command line imports this, so it stays light."""

from typing import Literal

DEFAULT_MODEL = "google-bert/bert-base-uncased"
DEFAULT_SPACY_MODEL = "en_core_web_lg"
DEFAULT_MAX_CANDIDATES = 200
NEUTRAL_CONTEXT = "the last word of this sentence is [MASK] ."

Precision = Literal["fp32", "fp16"]
MultiPiece = Literal["l2r", "original", "joint"]
Combine = Literal["sum", "mean", "concat"]
Pool = Literal["mean", "first", "last"]
SpanSource = Literal["auto", "offsets", "tags", "word"]
SimilarityMethod = Literal["bert", "dce"]
Scenario = Literal["word", "sentence"]
WorkloadName = Literal["cloze", "targets", "vectors", "mixed"]
Route = Literal["auto", "direct", "optimum"]
