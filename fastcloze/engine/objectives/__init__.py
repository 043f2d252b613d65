"""The kinds of model, by the `objective` that an architecture names."""

from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives.base import Objective
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.masked import Masked
from fastcloze.engine.objectives.view import View

OBJECTIVES: dict[str, type[Objective]] = {"masked": Masked, "causal": Causal}


def objective_of(encoder: Encoder, view: View) -> Objective:
    return OBJECTIVES[encoder.objective](encoder, view)
