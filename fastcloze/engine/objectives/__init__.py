"""The kinds of model, by the `objective` that an architecture names."""

from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives.base import Objective, View
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.masked import Masked

OBJECTIVES: dict[str, type[Objective]] = {"masked": Masked, "causal": Causal}


def objective_of(encoder: Encoder, view: View) -> Objective:
    return OBJECTIVES[encoder.objective](encoder, view)
