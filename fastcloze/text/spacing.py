"""Where a writer puts a space, and where a word ends, in any script.

This is the one place that knows. It goes by Unicode's properties: the general category, the classes
of line breaking (UAX 14) and those of word breaking (UAX 29).
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import regex

from fastcloze.ragged import Strings, classify

LOOK_BACK = 2000  # A quotation that opens more characters back than this is not seen.


def _test(character_class: str) -> Callable[[str], bool]:
    match = regex.compile(f"[{character_class}]", regex.V1).match
    return cache(lambda character: match(character) is not None)


is_letter = _test(r"\p{L}\p{M}")
is_in_a_word = _test(r"\p{L}\p{M}\p{N}")
_APOSTROPHE = r"[[\p{wb=Single_Quote}\p{wb=MidNumLet}]&&\p{Quotation_Mark}]"
is_apostrophe = _test(_APOSTROPHE)
_marks_an_elision = _test(_APOSTROPHE + r"\u02bc\u00b4`")  # People type these in its place.
_is_currency = _test(r"\p{Sc}")
# It is invisible, and does not end a word. Persian and Hindi spell with such joiners.
is_joiner = _test(r"[\p{wb=Extend}\p{wb=ZWJ}\p{wb=Format}]&&\p{Cf}")
# A letter of a script without spaces: Han, kana, Thai, Lao, Khmer, Burmese or Tibetan.
_UNSPACED = r"[[[\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{lb=SA}\p{Tibetan}]&&[\p{L}\p{M}]]--\p{Hangul}]"
is_unspaced = _test(_UNSPACED)
# A stop, a comma or a closing bracket, which follows its word directly.
_CLOSING = r"\p{Terminal_Punctuation}\p{Pe}"
is_closing = _test(_CLOSING)
_is_opening = _test(r"\p{Ps}\p{lb=OP}")
_is_quote = _test(r"\p{Quotation_Mark}")
_is_single_quote = _test(
    r"[\p{wb=Single_Quote}\p{wb=MidNumLet}\u201a\u201b\u2039\u203a]&&\p{Quotation_Mark}"
)
_never_opens_alone = _test(r"\p{Pf}--\p{Bidi_Mirrored}")  # Guillemets point either way.
_is_wide_mark = _test(r"[\p{ea=W}\p{ea=F}]&&\p{P}")  # Its glyph holds its own space.
_is_connecting = _test(r"\p{Pd}\p{lb=SY}")  # A hyphen, a dash or a slash.
_is_ellipsis = _test(r"\p{lb=IN}")
_is_hangul = _test(r"\p{Hangul}")
_is_space = _test(r"\p{Zs}\p{lb=ZW}\p{lb=WJ}")  # Not line breaks or tabs, which are layout.
_SHARED = r"\p{Quotation_Mark}\d"
_is_shared = _test(_SHARED)
_SHARED_END = regex.compile(rf"(?r)[[{_SHARED}]--[\p{{ea=W}}\p{{ea=F}}]]+$", regex.V1)
_QUOTE = regex.compile(r"\p{Quotation_Mark}")
# Han characters in a long run, or on both sides of a particle. Other scripts have long words.
_PHRASE = regex.compile(
    rf"\p{{Han}}{{5}}|\p{{Han}}[がをにはでと]\p{{Han}}|{_UNSPACED}{{20}}|{_UNSPACED}[{_CLOSING}]{_UNSPACED}",
    regex.V1,
)
_CLITIC = regex.compile(r"(?i)(['’](s|re|ve|ll|d|m)|n['’]t)\b")  # English corpora split these off.
_NOT_ELIDED = regex.compile(r"(?i)(\p{L}s|in|\bol|\d)\S$")  # As in `cats'`, `goin'` and `6'`.


@cache
def closing_marks() -> str:
    """Return the characters that `is_closing` accepts, for a class in one of Arrow's patterns."""
    first_plane = "".join(map(chr, range(0xD800))) + "".join(map(chr, range(0xE000, 0x10000)))
    marks = regex.findall(f"[{_CLOSING}]", first_plane)
    return "".join(f"\\x{{{ord(mark):x}}}" for mark in marks)


def _quote_opens(text: str, at: int, open_quotes: set[bool]) -> bool:
    """Tell a quote mark's side from its neighbours, or else from the quotations that are open.

    Its shape does not tell: “ opens in English and closes in German.
    """
    mark, before, after = text[at], text[at - 1 : at].strip(), text[at + 1 : at + 2].strip()
    if _is_opening(mark) or is_closing(mark):
        return _is_opening(mark)
    if is_in_a_word(after) and not is_in_a_word(before):
        return True
    if is_in_a_word(before) or is_closing(after) or (is_closing(before) and before not in ":："):
        return False
    return not _never_opens_alone(mark) and _is_single_quote(mark) not in open_quotes


def _open_quotes(text: str, end: int) -> set[bool]:
    """Return the kinds of quotation that are open at `end`: True for single, False for double."""
    open_quotes: set[bool] = set()
    for at in (match.start() for match in _QUOTE.finditer(text, 0, end)):
        if is_in_a_word(text[at - 1 : at]) and is_in_a_word(text[at + 1 : at + 2]):
            continue  # An apostrophe inside a word.
        change = open_quotes.add if _quote_opens(text, at, open_quotes) else open_quotes.discard
        change(_is_single_quote(text[at]))
    return open_quotes


def _opens(text: str, at: int) -> bool:
    if not _is_quote(text[at]):
        return _is_opening(text[at])
    return _quote_opens(text, at, _open_quotes(text, at))


def attaches(before: str, after: str, later: Iterable[str] = ()) -> bool:
    """Whether punctuation leaves no space between two texts: one ends in an opening mark, or the
    other begins with a closing one. `later` has the cells that follow them."""
    if _opens(before, len(before) - 1) or _CLITIC.match(after):
        return True
    is_possessive = before[-1] in "sS" and len(after) == 1 and is_apostrophe(after)
    if is_possessive and not any(is_apostrophe(cell[-1:]) for cell in later):
        return True
    if _is_quote(after[0]):
        return not _opens(f"{before} {after}", len(before) + 1)
    is_decimal_point = after[0] == "." and after[1:2].isdigit()
    return (is_closing(after[0]) or _is_ellipsis(after[0])) and not is_decimal_point


def is_in_unspaced_text(character: str) -> bool:
    return is_unspaced(character) or _is_wide_mark(character)


def _last_of_script(text: str) -> str:
    """Return the last character but for the digits and quote marks that every script shares."""
    return (_SHARED_END.sub("", text) or text)[-1]


def ends_in_unspaced_text(texts: Strings, ends: np.ndarray) -> np.ndarray:
    last = texts.character_before(ends)
    is_unspaced_end = classify(last, is_in_unspaced_text)
    for at in np.flatnonzero(classify(last, _is_shared)):
        is_unspaced_end[at] = is_in_unspaced_text(_last_of_script(_text_before(texts, ends[at])))
    return is_unspaced_end


def _text_before(texts: Strings, end: int) -> str:
    start = max(texts.starts[texts.row_of(np.array([end - 1]))[0]], end - LOOK_BACK)
    return texts.text(start, end)


def runs_on(before: str, after: str) -> bool:
    """Whether a writer would put a word after a text with no space between them.

    That is so in a script without spaces, and after a hyphen, an elision or an opening mark. A
    number also follows its currency sign so.
    """
    last, first = before[-1], after[:1]
    if is_in_unspaced_text(_last_of_script(before)) or is_unspaced(first):
        return not (_is_hangul(last) or _is_hangul(first))  # Korean has spaces around its Hanja.
    follows_a_word = is_in_a_word(before[-2:-1])
    if _is_connecting(last):
        return follows_a_word
    if _is_currency(last):
        return first.isdigit() and not follows_a_word
    if _marks_an_elision(last) and follows_a_word:
        closes_a_quotation = True in _open_quotes(before, len(before) - 1)
        return is_letter(first) and not (closes_a_quotation or _NOT_ELIDED.search(before))
    return _opens(before, len(before) - 1)


def where_text_runs_on(texts: Strings, ends: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
    """Apply `runs_on` to the text before each of `ends`, and any known word at `starts`."""
    last = texts.character_before(ends)
    first = np.full_like(last, ord("a")) if starts is None else texts.character_at(starts)
    is_joined = classify(last, _may_run_on) | classify(first, is_unspaced)
    for at in np.flatnonzero(is_joined):
        is_joined[at] = runs_on(_text_before(texts, ends[at]), chr(first[at]))
    return is_joined


def _may_run_on(last: str) -> bool:
    tests = is_in_unspaced_text, _is_connecting, _is_shared, _is_opening, _marks_an_elision
    return any(test(last) for test in (*tests, _is_currency))


@cache
def unspaced_letters() -> str:
    """Return a pattern for one letter that `is_unspaced`, in a form that polars and Arrow take."""
    every = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x40000)]))
    runs = regex.findall(f"{_UNSPACED}+", every, regex.V1)
    return "[" + "".join(f"{run[0]}-{run[-1]}" for run in runs) + "]"


def count_unspaced(texts: Strings, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Count the letters of scripts without spaces in some stretches of the texts."""
    positions = texts.character_starts[:-1][classify(texts.code_points, is_unspaced)]
    return np.searchsorted(positions, ends) - np.searchsorted(positions, starts)


def looks_like_a_phrase(word: str) -> bool:
    """Whether what white space leaves whole is surely more than one word."""
    return _PHRASE.search(word) is not None


def odd_spaces(texts: Strings) -> np.ndarray:
    """Return the position after each space that is not a plain one, or that follows another."""
    data = texts.data
    starts = np.flatnonzero(data >= 0xC0)  # Only the characters beyond ASCII are decoded.
    ends = texts.character_ends(starts[classify(texts.character_at(starts), _is_space)])
    is_plain = np.append(data == ord(" "), False)
    doubled = np.flatnonzero(is_plain[1:] & is_plain[:-1]) + 2
    after = np.sort(np.concatenate([ends, ends[is_plain[ends]] + 1, doubled]))
    is_first_plain = np.isin(after - 1, texts.starts) & (data[after - 1] == ord(" "))
    return after[~is_first_plain]  # The space before that one ends another text.
