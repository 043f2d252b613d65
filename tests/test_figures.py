"""A label in any script is drawn with a font that has it, or draws a notice."""

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, image

from fastcloze.plotting import figure

LABEL = "同义词"


@pytest.fixture
def installed(monkeypatch):
    """The list of fonts, which has none of the system's until a test adds one."""
    manager = font_manager.fontManager
    own = [font for font in manager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(manager, "ttflist", own)
    return manager


def write_font_of_squares(path):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in (0, 1000), (1000, 1000), (1000, 0):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "square"])
    font.setupCharacterMap(dict.fromkeys(map(ord, LABEL), "square"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "square"], (1000, 0)))
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable(
        {"familyName": "Noto Sans CJK SC", "styleName": "Regular", "psName": "Squares"}
    )
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def black_pixels(folder):
    with figure(folder / "plot", 2, 1) as drawing:
        drawing.text(0.1, 0.2, LABEL, fontsize=36)
    return (image.imread(folder / "plot.png")[..., 0] < 0.5).sum()


def test_an_installed_font_is_used(installed, tmp_path, caplog):
    installed.addfont(write_font_of_squares(tmp_path / "squares.ttf"))
    # At 200 dots an inch, 36 points are 100 pixels.
    assert black_pixels(tmp_path) == pytest.approx(3 * 100 * 100, rel=0.03)
    assert not caplog.text


def test_characters_that_no_font_has_draw_a_notice(installed, tmp_path, caplog):
    black_pixels(tmp_path)
    assert "No installed font has '义同词', so plot.png shows boxes" in caplog.text
    assert LABEL in (tmp_path / "plot.svg").read_text(encoding="utf-8")
