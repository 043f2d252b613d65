"""What the figures of the studies and of the benchmark share: their look, fonts and dot plots."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastcloze.errors import log
from fastcloze.files import atomic
from fastcloze.lazy import pl
from fastcloze.paths import AnyPath

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^DvPX*"
_LINES = ["-", "--", "-.", ":"]
# A character is drawn in the first of these that is installed and has it: Noto's, then those that
# come with macOS and with Windows. DejaVu comes with matplotlib.
_SCRIPTS = [
    "CJK JP",
    "CJK SC",
    "Arabic",
    "Bengali",
    "Devanagari",
    "Ethiopic",
    "Tamil",
    "Telugu",
    "Thai",
]
_FONTS = ["DejaVu Sans", *(f"Noto Sans {script}" for script in _SCRIPTS), "WenQuanYi Zen Hei"]
_FONTS += ["Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"]
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A user's $ stays a dollar sign.
    "text.usetex": False,
}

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
    installed = set(font_manager.get_font_names())
    fonts: dict[Any, Any] = {"font.family": [family for family in _FONTS if family in installed]}
    with (
        matplotlib.rc_context(_STYLE | fonts),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        drawing = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield drawing
        for kind in "png", "svg":
            with atomic(stem.with_name(f"{stem.name}.{kind}")) as temporary:
                drawing.savefig(temporary, format=kind, dpi=200)
    codes = {
        code for each in caught or () for code in re.findall(r"^Glyph (\d+)", str(each.message))
    }
    if missing := "".join(sorted(chr(int(code)) for code in codes)):
        log.warning(
            f"No installed font has {label(missing, 12)!r}, so {stem.name}.png shows boxes in "
            f"their place. Install the Noto fonts, remove {matplotlib.get_cachedir()}, and run "
            "this again. The SVG has them as text."
        )


def estimates(rows: pl.DataFrame, measure: str) -> list[np.ndarray]:
    """Give a measure's values, and the low and high ends of their intervals."""
    return [rows[measure + end].to_numpy() for end in ("", "_low", "_high")]


@contextmanager
def dot_plot(
    stem: AnyPath,
    labels: Sequence[str],
    tables: Mapping[str, pl.DataFrame],
    measure: str,
    limits: tuple[float, float],
    *,
    is_first_pooled: bool,
) -> Iterator[Axes]:
    """Plot a line for each label, with each table's estimate on it, and yield the axes."""
    height = max(len(labels) * (0.09 + 0.06 * len(tables)), 0.3 * min(len(labels), 6), 0.5)
    with figure(stem, 3.9 + 0.07 * max(map(len, labels)), 1.1 + height) as drawing:
        axes = drawing.subplots()
        axes.set_xlim(limits)
        lines, n_beyond = np.arange(len(labels)), 0
        for number, (name, rows) in enumerate(tables.items()):
            value, low, high = estimates(rows, measure)
            at = lines + 0.7 * ((number + 0.5) / len(tables) - 0.5)
            look: dict[str, Any] = series(number) | {"linestyle": ""}
            axes.hlines(at, low, high, color=look["color"], linewidth=1.1)
            axes.plot(value, at, markersize=4, label=label(name), **look)
            for points in value, low, high:
                n_beyond += mark_beyond(axes, at, points, look["color"], along_x=True)
        if n_beyond:
            axes.plot([], [], ">", color="0.3", markersize=4, label=BEYOND)
        for line in lines[::2]:
            axes.axhspan(line - 0.5, line + 0.5, color="0.96", linewidth=0, zorder=0)
        axes.set_yticks(lines, labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0, pad=6)
        if is_first_pooled:
            axes.get_yticklabels()[0].set_fontweight("bold")
        yield axes
        legend_above(drawing, *axes.get_legend_handles_labels())
