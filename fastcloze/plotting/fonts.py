"""Find installed fonts for the characters that a figure's own font lacks."""

from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def add_fallback_fonts(drawing: Figure) -> set[str]:
    """Give each text the fonts that it needs, and return the characters that no font has."""
    texts = drawing.findobj(Text)
    shown = {c for text in texts for c in text.get_text() if c.isprintable() and not c.isspace()}
    lacking = shown - _covered(font_manager.findfont(font_manager.FontProperties()), shown)
    families, missing = _families_for(lacking) if lacking else ([], lacking)
    for text in texts:
        if lacking & set(text.get_text()):
            text.set_fontfamily([*text.get_fontfamily(), *families])
    return missing


def _families_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Font families that between them have the characters, and the characters that none has."""
    manager = font_manager.fontManager
    # matplotlib lists the system's fonts only once, and so misses those installed since.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # It cannot draw with some, such as colour emoji.
            manager.addfont(path)
    families = []
    for font in sorted(manager.ttflist, key=_plainest_first):
        # A "last resort" font claims every character, and draws a box for each.
        is_real = "lastresort" not in font.name.lower().replace(" ", "")
        if characters and is_real and (covered := _covered(font.fname, characters)):
            families.append(font.name)
            characters = characters - covered
    return families, characters


def _plainest_first(font: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
    return font.style != "normal", font.weight != 400, "Sans" not in font.name, font.name


def _covered(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # The font has been removed since it was listed.
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}
