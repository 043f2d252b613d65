"""The look that all figures share."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastcloze.errors import log
from fastcloze.files import atomic
from fastcloze.paths import AnyPath
from fastcloze.plotting.fonts import add_fallback_fonts

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^DvPX*"
_LINES = ["-", "--", "-.", ":"]

BEYOND = "beyond the axis"  # The legend's name for what `mark_beyond` draws.


def series(number: int) -> dict[str, Any]:
    looks = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _LINES}
    return {key: choices[number % len(choices)] for key, choices in looks.items()}


def label(text: str, width: int = 40) -> str:
    """A user's text, fit for a title. It loses its middle, since long names often begin alike."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def scatter(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    """The more points there are, the smaller and fainter each is."""
    size, opacity = (14, 0.9) if x.size < 50 else (10, 0.4) if x.size < 1000 else (5, 0.25)
    axes.scatter(x, y, size, colour, alpha=opacity, linewidths=0, rasterized=True)


def mark_beyond(
    axes: Axes, positions: np.ndarray, values: np.ndarray, colour: str, *, along_x: bool = False
) -> int:
    """Point an arrowhead at each value that is outside the axis, and return how many are."""
    low, high = axes.get_xlim() if along_x else axes.get_ylim()
    sides = [(values < low, low, "v<"[along_x]), (values > high, high, "^>"[along_x])]
    for is_beyond, edge, marker in (side for side in sides if side[0].any()):
        points = positions[is_beyond], np.full(is_beyond.sum(), edge)
        axes.plot(*points[:: -1 if along_x else 1], marker, color=colour, ms=5, clip_on=False)
    return sum(int(side[0].sum()) for side in sides)


def legend_above(drawing: Figure, keys: list[Any], names: list[str]) -> None:
    """In one line if it fits."""
    fits = sum(len(name) + 8 for name in names) < 13 * drawing.get_figwidth()
    drawing.legend(keys, names, loc="outside upper center", ncols=len(names) if fits else 1)


@contextmanager
def figure(stem: AnyPath, width_inches: float, height_inches: float) -> Iterator[Figure]:
    """Yield a figure to draw on, and save it as PNG and SVG."""
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcParams.update(
            {
                "font.size": 9,
                "axes.titlesize": 9,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "legend.frameon": False,
                "svg.fonttype": "none",
                "text.parse_math": False,  # A user's $ stays a dollar sign.
                "text.usetex": False,
            }
        )
        drawing = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield drawing
        missing = add_fallback_fonts(drawing)
        for kind in "png", "svg":
            with atomic(stem.with_name(f"{stem.name}.{kind}")) as temporary:
                drawing.savefig(temporary, format=kind, dpi=200)
    if missing:
        log.warning(
            f"No installed font has {label(''.join(sorted(missing)), 12)!r}, so {stem.name}.png "
            "shows boxes in their place. Install a font that has them, such as one of the Noto "
            "fonts, and run this again. The SVG has them as text."
        )
