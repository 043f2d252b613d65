"""The kinds of model, by the `objective` that an architecture names."""

from fastcloze.engine.objectives.base import ContextSettings, Objective
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.masked import Masked
from fastcloze.text.tokens import Encoder

OBJECTIVES: dict[str, type[Objective]] = {"masked": Masked, "causal": Causal}


def objective_of(encoder: Encoder, settings: ContextSettings) -> Objective:
    return OBJECTIVES[encoder.objective](encoder, settings)
