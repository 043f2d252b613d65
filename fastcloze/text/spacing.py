"""Where a writer puts a space, and where a word ends, in any script.

This is the one place that knows. It goes by Unicode's properties: the general category, the classes
of line breaking (UAX 14) and those of word breaking (UAX 29).
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import regex

from fastcloze.ragged import Strings, classify, offsets_of

_LOOK_BYTES = 2000  # A quotation that opens further back than this is not seen.


def character_test(character_class: str) -> Callable[[str], bool]:
    match = regex.compile(f"[{character_class}]", regex.V1).match
    return cache(lambda character: match(character) is not None)


is_letter = character_test(r"\p{L}\p{M}")
is_in_a_word = character_test(r"\p{L}\p{M}\p{N}")
_APOSTROPHE = r"[[\p{wb=Single_Quote}\p{wb=MidNumLet}]&&\p{Quotation_Mark}]"
is_apostrophe = character_test(_APOSTROPHE)
_marks_an_elision = character_test(
    _APOSTROPHE + r"\u02bc\u00b4`"
)  # People type these in its place.
_is_currency = character_test(r"\p{Sc}")
# It is invisible, and does not end a word. Persian and Hindi spell with such joiners.
is_joiner = character_test(r"[\p{wb=Extend}\p{wb=ZWJ}\p{wb=Format}]&&\p{Cf}")
# A letter of a script without spaces: Han, kana, Thai, Lao, Khmer, Burmese or Tibetan.
_UNSPACED = r"[[[\p{lb=ID}\p{lb=CJ}\p{lb=NS}\p{lb=SA}\p{Tibetan}]&&[\p{L}\p{M}]]--\p{Hangul}]"
is_unspaced = character_test(_UNSPACED)
# A stop, a comma or a closing bracket, which follows its word directly.
_CLOSING = r"\p{Terminal_Punctuation}\p{Pe}"
is_closing = character_test(_CLOSING)
_is_opening = character_test(r"\p{Ps}\p{lb=OP}")
_is_quote = character_test(r"\p{Quotation_Mark}")
_is_single_quote = character_test(
    r"[\p{wb=Single_Quote}\p{wb=MidNumLet}\u201a\u201b\u2039\u203a]&&\p{Quotation_Mark}"
)
_never_opens_alone = character_test(r"\p{Pf}--\p{Bidi_Mirrored}")  # Guillemets point either way.
_is_wide_mark = character_test(r"[\p{ea=W}\p{ea=F}]&&\p{P}")  # Its glyph holds its own space.
_is_connecting = character_test(r"\p{Pd}\p{lb=SY}")  # A hyphen, a dash or a slash.
_is_ellipsis = character_test(r"\p{lb=IN}")
_is_hangul = character_test(r"\p{Hangul}")
is_punctuation = character_test(r"\p{P}")
_SHARED = r"\p{Quotation_Mark}\d"
_is_shared = character_test(_SHARED)
_SHARED_END = regex.compile(rf"(?r)[[{_SHARED}]--[\p{{ea=W}}\p{{ea=F}}]]+$", regex.V1)
_QUOTE = regex.compile(r"\p{Quotation_Mark}")
# Han characters in a long run, or on both sides of a particle. Other scripts have long words.
_PHRASE = regex.compile(
    rf"\p{{Han}}{{5}}|\p{{Han}}[がをにはでと]\p{{Han}}|{_UNSPACED}{{20}}|{_UNSPACED}[{_CLOSING}]{_UNSPACED}",
    regex.V1,
)
_UNSPACED_RUN = regex.compile(f"{_UNSPACED}+", regex.V1)
_SEGMENTED = regex.compile(rf"{_UNSPACED}\s{_UNSPACED}", regex.V1)
_HAN = regex.compile(r"\p{Han}")
_LONGEST_MEAN_WORD = 7
# English corpora split these off. The `'s` of Dutch `'s avonds` is a word.
_CLITIC = regex.compile(
    r"(?i)(['’](s|re|ve|ll|d|m)|n['’]t)\b(?! (avond|morgen|middag|nacht|ochtend)s)"
)
# Words that join the next one, as `l'` and `dell'` do, and `cats'` and `hab'` do not.
_ELIDED = regex.compile(
    r"(?ir)\b([^\W\daeiou]|(?-i:O)|\p{L}*(qu|ll)|(ness|qualc|ciasc)?un|quest|anch|co[ms]|dov|senz"
    r"|tutt|sant|mezz|vent|aujourd|entr)\S$"
)
_REST_OF_A_CLITIC = regex.compile(r"(?i)(s|t|re|ve|ll|d|m)\b")
# A hyphen before one of these is suspended, as in `pre- and post-war`.
_CONJUNCTION = regex.compile(
    r"(and|n?or|to|than|versus|vs\.?|und|oder|sowie|als|bzw\.|bis|en|of|och|eller|og|ja|tai)(\s|$)"
)
# These only look like closing marks, as `.5`, `.NET` and `:)` do.
_NOT_CLOSING = regex.compile(r"\.[\d\p{Lu}]|[:;]-?[()DP](\s|$)")
_CLOSES_A_QUOTATION = regex.compile(r"['’](\s|$)")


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


def _text_before(texts: Strings, end: int, text_start: int) -> str:
    return _with_plain_quotes(texts.text(max(text_start, end - _LOOK_BYTES), end))


def _text_after(texts: Strings, start: int, text_end: int) -> str:
    return _with_plain_quotes(texts.text(start, min(text_end, start + _LOOK_BYTES)))


def _with_plain_quotes(text: str) -> str:
    """TeX and the Penn Treebank write a double quote mark as two single ones."""
    return text.replace("``", "“").replace("''", "”")


def closes(before: str, after: str) -> bool:
    """Whether a text begins with closing punctuation or a clitic, and so follows with no space."""
    first, last = after[0], before[-1]
    if _CLITIC.match(after) or (first == "%" and last.isdigit()):
        return True
    if first == "-":  # As in `well` and `-known`.
        return is_in_a_word(last) and is_letter(after[1:2])
    is_possessive = last in "sS" and _CLOSES_A_QUOTATION.match(after)
    if is_possessive and not _CLOSES_A_QUOTATION.search(after, 1):
        return True
    if _is_quote(first):
        return not _opens(f"{before} {after[:2]}", len(before) + 1)
    return (is_closing(first) or _is_ellipsis(first)) and not _NOT_CLOSING.match(after)


def where_it_closes(texts: Strings, spaces: np.ndarray) -> np.ndarray:
    """Apply `closes` to the texts on the two sides of each of these spaces."""
    first, data = texts.character_at(spaces + 1), texts.data
    second = data[np.minimum(texts.character_ends(spaces + 1), len(data) - 1)]
    is_sure = classify(first, is_closing) & (second == ord(" "))
    may_be_not = ((first | 0x20) == ord("n")) & ((second == ord("'")) | (second == "’".encode()[0]))
    for at in np.flatnonzero((classify(first, _may_close) | may_be_not) & ~is_sure):
        row = texts.row_of(space := spaces[at])
        before = _text_before(texts, space, texts.starts[row])
        is_sure[at] = closes(before, _text_after(texts, space + 1, texts.ends[row]))
    return is_sure


def _may_close(first: str) -> bool:
    return first in "%-" or is_closing(first) or _is_quote(first) or _is_ellipsis(first)


def is_in_unspaced_text(character: str) -> bool:
    return is_unspaced(character) or _is_wide_mark(character)


def _last_of_script(text: str) -> str:
    """Return the last character but for the digits and quote marks that every script shares."""
    return (_SHARED_END.sub("", text) or text)[-1]


def ends_in_unspaced_text(texts: Strings, ends: np.ndarray) -> np.ndarray:
    last = texts.character_before(ends)
    is_unspaced_end = classify(last, is_in_unspaced_text)
    for at in np.flatnonzero(classify(last, _is_shared)):
        before = _text_before(texts, ends[at], texts.starts[texts.row_of(ends[at] - 1)])
        is_unspaced_end[at] = is_in_unspaced_text(_last_of_script(before))
    return is_unspaced_end


def runs_on(before: str, after: str) -> bool:
    """Whether a word follows a hyphen, an elision or an opening mark, and so has no space.

    A number also follows its currency sign so.
    """
    last, first = before[-1], after[:1]
    follows_a_word = is_in_a_word(before[-2:-1])
    if _is_connecting(last):
        if last == "—" and before.rfind(" —") == before.rfind("—", 0, -1) - 1 >= 0:
            return False  # It closes an aside, as in Spanish.
        return follows_a_word and not (last == "-" and _CONJUNCTION.match(after))
    if _is_currency(last):
        return first.isdigit() and not follows_a_word
    if _marks_an_elision(last) and follows_a_word:
        closes_a_quotation = True in _open_quotes(before, len(before) - 1)
        is_elided = _ELIDED.search(before[-20:]) or _REST_OF_A_CLITIC.match(after)
        return is_letter(first) and bool(is_elided) and not closes_a_quotation
    return _opens(before, len(before) - 1)


def where_text_runs_on(texts: Strings, ends: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
    """Return where a writer puts no space between the text before `ends` and the word at `starts`.

    That is so in a script without spaces, and where `runs_on`. The words may be unknown.
    """
    last, row = texts.character_before(ends), texts.row_of(ends - 1)
    first = np.full_like(last, ord("a")) if starts is None else texts.character_at(starts)
    sides = classify(last, is_in_unspaced_text), classify(first, is_in_unspaced_text)
    is_joined = sides[0] & sides[1]
    if (is_mixed := sides[0] ^ sides[1]).any():  # Korean has spaces around its Hanja.
        is_mixed &= ~classify(last, _is_hangul) & ~classify(first, _is_hangul)
        rows, place = np.unique(row[is_mixed], return_inverse=True)
        mixed = Strings.from_arrow(texts.to_arrow().take(rows))
        is_joined[is_mixed] = is_mostly_unspaced(mixed)[place]
    for at in np.flatnonzero(classify(last, may_run_on) & ~is_joined):
        after = "a" if starts is None else _text_after(texts, starts[at], texts.ends[row[at]])
        is_joined[at] = runs_on(_text_before(texts, ends[at], texts.starts[row[at]]), after)
    return is_joined


def may_run_on(last: str) -> bool:
    tests = _is_connecting, _is_quote, _is_opening, _marks_an_elision, _is_currency
    return any(test(last) for test in tests)


def is_mostly_unspaced(texts: Strings) -> np.ndarray:
    """Return a mask of the texts in a script without spaces, though they may quote another.

    One of its letters counts for two Latin ones, and for four if the text begins with one.
    """
    is_own = classify(texts.code_points, is_in_unspaced_text)
    is_other = classify(texts.code_points, is_letter) & ~is_own
    bounds = np.searchsorted(texts.character_starts, texts.offsets)
    n_own, n_other = (np.diff(offsets_of(where)[bounds]) for where in (is_own, is_other))
    return n_own * np.where(np.append(is_own, False)[bounds[:-1]], 4, 2) > n_other


@cache
def unspaced_letters() -> str:
    """Return a pattern for one letter that `is_unspaced`, in a form that polars and Arrow take."""
    every = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x40000)]))
    runs = _UNSPACED_RUN.findall(every)
    return "[" + "".join(f"{run[0]}-{run[-1]}" for run in runs) + "]"


def count_unspaced(texts: Strings, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Count the letters of scripts without spaces in some stretches of the texts."""
    positions = texts.character_starts[:-1][classify(texts.code_points, is_unspaced)]
    return np.searchsorted(positions, ends) - np.searchsorted(positions, starts)


def looks_like_a_phrase(word: str) -> bool:
    """Whether what white space leaves whole is surely more than one word."""
    return _PHRASE.search(word) is not None


def is_segmented(text: str) -> bool:
    """Whether spaces part the words of a script that has none. Thai has them between phrases."""
    runs = _UNSPACED_RUN.findall(text)
    size = sum(map(len, runs)) + len(_HAN.findall(text))  # A Han character counts for two letters.
    return _SEGMENTED.search(text) is not None and size < _LONGEST_MEAN_WORD * len(runs)
