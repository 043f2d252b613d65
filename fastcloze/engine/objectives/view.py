"""How a task wants the model to see its texts."""

from dataclasses import dataclass

from fastcloze.options import MultiPiece


@dataclass(frozen=True, kw_only=True)
class View:
    """Most fields are the options of the same names. An objective refuses those that it lacks."""

    multi_piece: MultiPiece = "l2r"
    segments: bool = False
    correct_boundaries: bool = False
    bos: bool = True
    leading_space: bool = False
    window: int | None = None
    has_stand_ins: bool = False  # The targets only hold the places of blanks.
    reads_own_vectors: bool = False  # Vectors are of a span's own tokens, and not of its blank.
    # Running text has its windows at fixed places, `stride` apart. A target has one of its own.
    is_running_text: bool = False
    stride: int | None = None
