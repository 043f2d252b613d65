"""Write out windows of tokens as sequences, grouped by exact length, each distinct one once."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from fastcloze.models.batch import Batch
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.ragged import Records, ranges
from fastcloze.runtime.batching import Schedule


@dataclass(frozen=True)
class Windows(Records):
    """Passes through the model, each a window of the flat token ids with one readout in it.

    The other positions count from the window's `start`. The tokens from `hide_from` up to
    `hide_to` are replaced, which is how an objective keeps the model from seeing them.
    """

    start: np.ndarray
    length: np.ndarray
    hide_from: np.ndarray
    hide_to: np.ndarray
    skipped: np.ndarray  # Tokens left out after those, where one stands for several.
    position: np.ndarray
    width: np.ndarray


def bucket(
    ids: np.ndarray, windows: Windows, special: SpecialTokens, hidden_as: int = 0
) -> Schedule:
    buckets: list[Batch] = []
    order = np.empty(len(windows), np.int64)
    done = 0
    for members in group_by_length(windows.length):
        group = windows[members]
        sequences, sequence = _distinct_rows(_write_out(ids, group, special, hidden_as))
        length = sequences.shape[1]
        cell = sequence * length + (group.position + len(special.before))
        target = ids[group.start + group.position]
        key = (cell * length + group.width) * (int(target.max()) + 1) + target
        _, kept, place = np.unique(key, return_index=True, return_inverse=True)
        buckets.append(Batch(sequences, cell[kept], group.width[kept], target[kept]))
        order[members] = done + place
        done += len(kept)
    return Schedule(buckets, order)


def group_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    if not len(lengths):
        return []
    # In 16 bits, a stable sort is a radix sort.
    order = np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")
    return np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1)


def _write_out(
    ids: np.ndarray, group: Windows, special: SpecialTokens, hidden_as: int
) -> np.ndarray:
    length, n_before = int(group.length[0]), len(special.before)
    slid = sliding_window_view(ids, length)
    sequences = np.empty((len(group), n_before + length + len(special.after)), np.int32)
    sequences[:, :n_before], sequences[:, n_before + length :] = special.before, special.after
    text = sequences[:, n_before : n_before + length]
    text[:] = slid[group.start]
    if len(cut := np.flatnonzero(group.skipped)):
        is_after = np.arange(length) >= group.hide_to[cut, None]
        text[cut] = np.where(is_after, slid[group.start[cut] + group.skipped[cut]], text[cut])
    first_hidden = np.arange(len(group)) * sequences.shape[1] + n_before + group.hide_from
    sequences.ravel()[ranges(first_hidden, group.hide_to - group.hide_from)] = hidden_as
    return sequences


def _distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows, and each row's index among them. No hash is used."""
    width = matrix.shape[1]
    rows = pa.Array.from_buffers(pa.binary(4 * width), len(matrix), [None, pa.py_buffer(matrix)])
    coded = rows.dictionary_encode()
    distinct = np.frombuffer(coded.dictionary.buffers()[1], np.int32, len(coded.dictionary) * width)
    return distinct.reshape(-1, width), coded.indices.to_numpy().astype(np.int64)
