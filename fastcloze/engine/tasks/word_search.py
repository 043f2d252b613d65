"""Find the most probable whole words after many contexts at once.

A prefix is at least as probable as any word that begins with it. So once a context has K words,
only a prefix that is more probable than the Kth can still matter, and the search is exact when
none is left. Each round runs the best prefixes of all contexts together, and gets for each the
probability that it ends there and the best tokens that continue it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fastcloze.models.batch import Results
from fastcloze.ragged import Records, expand
from fastcloze.text.whole_words import WholeWords, ending_of

MAX_PIECES = 12
_MAX_ROUNDS = 24
# Only a probable prefix can have many continuations that matter, and sorting them takes time. So in
# each round, all but a context's leading prefixes get few next tokens.
_N_LEADING, _FEW_NEXT = 64, 256
_NEGLIGIBLE = 0.01  # A share of a word's probability, which is 0.014 bit.
_RULED_OUT = -1e8  # The model gives less than this for a token of the wrong class.


@dataclass(frozen=True)
class Prefixes(Records):
    context: np.ndarray
    ids: np.ndarray  # [prefixes, MAX_PIECES], of which the first `n_pieces` count.
    n_pieces: np.ndarray
    log_prob: np.ndarray

    def ranked(self) -> tuple["Prefixes", np.ndarray]:
        """Sort them by context and from the most probable down, and give each one's rank from 0."""
        ordered = self[np.lexsort((-self.log_prob, self.context))]
        return ordered, expand(np.bincount(ordered.context))[1]


RunPrefixes = Callable[[Prefixes, int | None], Results]  # It is also told `Schedule.most_next`.


def n_next_tokens(top_k: int) -> int:
    """Return how many continuations of each prefix are looked at."""
    return 4 * top_k + 32


def n_prefixes_per_round(top_k: int) -> int:
    """Return the most prefixes that one context may run in a round."""
    return 2 * top_k + 8


class WordSearch:
    def __init__(self, words: WholeWords, n_contexts: int, top_k: int, max_pieces: int) -> None:
        self._words, self._top_k, self._max_pieces = words, top_k, max_pieces
        none = np.zeros(n_contexts, np.int64)
        self.roots = Prefixes(
            np.arange(n_contexts), np.zeros((n_contexts, MAX_PIECES), np.int32), none, none * 0.0
        )
        self.found = self._open = self.roots[:0]
        self.is_broken = np.zeros(n_contexts, bool)  # The model gave NaN.
        self._to_beat = np.full(n_contexts, _RULED_OUT)  # The log probability of the Kth word.
        self._unseen = np.full(n_contexts, -np.inf)  # No word that was passed over is above this.

    @property
    def is_cut_short(self) -> np.ndarray:
        return self._unseen > self._to_beat

    def take_single_tokens(self, first: Results) -> None:
        """For a masked model, whose words are the tokens at the blank."""
        self._accept(self._children(self.roots, first))

    def search(self, first: Results, run: RunPrefixes) -> None:
        """`first` has the results of the contexts alone."""
        self._open = self._children(self.roots, first)
        for number in range(_MAX_ROUNDS):
            candidates, rank = self._able_to_win(self._open).ranked()
            # At first nothing is known, and most of the best tokens will turn out to be words.
            is_due = rank < (n_prefixes_per_round(self._top_k) if number else self._top_k + 2)
            due, self._open = candidates[is_due], candidates[~is_due]
            if not len(due.context):
                break
            is_viable = np.array([self._words.may_become_a_word(ids) for ids in _pieces(due)], bool)
            is_leading = (rank[is_due] < _N_LEADING) | (n_next_tokens(self._top_k) <= _FEW_NEXT)
            self._expand(due[is_viable & is_leading], run, None)
            self._expand(due[is_viable & ~is_leading], run, _FEW_NEXT)
        np.maximum.at(self._unseen, self._open.context, self._open.log_prob)

    def _expand(self, due: Prefixes, run: RunPrefixes, most_next: int | None) -> None:
        """Run some prefixes: accept those that are words, and keep their best continuations."""
        if not len(due := self._able_to_win(due)):
            return
        results = run(due, most_next)
        with np.errstate(divide="ignore"):
            ending = np.log(self._ending(due, results, run))
        self._accept(Prefixes(due.context, due.ids, due.n_pieces, due.log_prob + ending))
        self._open = self._open.joined(self._children(due, results))

    def _ending(self, due: Prefixes, results: Results, run: RunPrefixes) -> np.ndarray:
        """Return the probability that each prefix ends there.

        Some tokens leave that open: an apostrophe, as in `didn`, `'`, `t`, a joiner, or the first
        bytes of a character. Where one could matter, the model is asked what follows it.
        """
        words, last = self._words, len(self._words.texts) - 1  # Padding may follow the last token.
        ending = results["class_probs"][:, 0].astype(np.float64)
        least, most = _NEGLIGIBLE * ending, self._max_pieces
        ids = results["next_ids"].clip(0, last)
        parent, place = np.nonzero(words.is_undecided[ids] & self._is_word(due)[:, None])
        owner, shares = parent, np.exp(results["next_log_probs"][parent, place], dtype=np.float64)
        pending = [words.texts[token] for token in ids[parent, place]]
        while (is_asked := (shares > least[owner]) & (due.n_pieces[parent] < most)).any():
            due = _extended(due, results, parent[is_asked], place[is_asked])
            results, owner, shares = run(due, _FEW_NEXT), owner[is_asked], shares[is_asked]
            pending, ids = list(compress(pending, is_asked)), results["next_ids"].clip(0, last)
            texts = [
                [text + words.texts[i] for i in row]
                for text, row in zip(pending, ids.tolist(), strict=True)
            ]
            ends, is_undecided = np.array([[*map(ending_of, row)] for row in texts]).transpose(
                2, 0, 1
            )
            following = np.exp(results["next_log_probs"], dtype=np.float64)
            # The model's answer replaces the guess. A listed token is judged with what it follows.
            answers = results["class_probs"][:, 0] + (following * (ends - words.ends[ids])).sum(1)
            np.add.at(
                ending, owner, shares * (answers - [ending_of(text).ends for text in pending])
            )
            parent, place = np.nonzero(is_undecided)
            pending = [texts[row][column] for row, column in zip(parent, place, strict=True)]
            owner, shares = owner[parent], shares[parent] * following[parent, place]
        return ending.clip(0, 1)

    def _children(self, parents: Prefixes, results: Results) -> Prefixes:
        log_probs = parents.log_prob[:, None] + results["next_log_probs"]
        self.is_broken[parents.context[~np.isfinite(results["log_prob"])]] = True
        is_full = parents.n_pieces == self._max_pieces
        best_unseen = np.where(is_full, log_probs[:, 0], log_probs[:, -1])
        np.fmax.at(self._unseen, parents.context, best_unseen)
        is_candidate = (log_probs > self._to_beat[parents.context, None]) & ~is_full[:, None]
        return _extended(parents, results, *np.nonzero(is_candidate))

    def _accept(self, ended: Prefixes) -> None:
        ended = self._able_to_win(ended)
        best, rank = self.found.joined(ended[self._is_word(ended)]).ranked()
        self.found, last = best[rank < self._top_k], best[rank == self._top_k - 1]
        self._to_beat[last.context] = last.log_prob

    def _able_to_win(self, prefixes: Prefixes) -> Prefixes:
        return prefixes[prefixes.log_prob > self._to_beat[prefixes.context]]

    def _is_word(self, prefixes: Prefixes) -> np.ndarray:
        return np.array([word is not None for word in self.decode(prefixes)], bool)

    def decode(self, prefixes: Prefixes) -> list[str | None]:
        return list(map(self._words.word, _pieces(prefixes)))


def _pieces(prefixes: Prefixes) -> list[tuple[int, ...]]:
    pairs = zip(prefixes.ids.tolist(), prefixes.n_pieces.tolist(), strict=True)
    return [tuple(ids[:count]) for ids, count in pairs]


def _extended(
    parents: Prefixes, results: Results, parent: np.ndarray, place: np.ndarray
) -> Prefixes:
    """Return the prefixes `parent`, each extended by its next token at `place`."""
    ids, n_pieces = parents.ids[parent], parents.n_pieces[parent]
    ids[np.arange(len(ids)), n_pieces] = results["next_ids"][parent, place]
    log_prob = parents.log_prob[parent] + results["next_log_probs"][parent, place]
    return Prefixes(parents.context[parent], ids, n_pieces + 1, log_prob)
