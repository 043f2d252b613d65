"""Pack sequences that begin alike into trees, so that a causal model computes a prefix once.

Sorted, the sequences are the paths of one tree in depth-first order. That order is cut into
*packs*, each of which runs as one sequence. A token keeps its own position, and is seen only by
the tokens from itself up to its `end`, which are those that continue it.
"""

import numpy as np
import pyarrow.compute as pc

from fastcloze.engine.objectives.buckets import group_by_length
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Batch
from fastcloze.ragged import as_bytes, expand, offsets_of, ranges
from fastcloze.runtime.batching import Schedule

_LENGTH_MULTIPLE = 8  # CUDA's fused attention takes a mask only if its rows are aligned.
_MAX_BRANCH_TOKENS = 1536  # How many a pack may hold beyond those of its first sequence.


def pack_trees(
    ids: np.ndarray,
    lengths: np.ndarray,
    readouts: tuple[np.ndarray, np.ndarray, np.ndarray],
    sizes: Sizes,
) -> Schedule:
    """`ids` holds the sequences end to end. A readout has a sequence, a position and a target."""
    if not (count := len(lengths)):
        return Schedule([], np.zeros(0, np.int64))
    offsets = offsets_of(lengths)
    order = pc.sort_indices(as_bytes(ids, offsets)).to_numpy().astype(np.int64)
    starts, lengths = offsets[order], lengths[order]
    shared = _shared_with_previous(ids, starts, lengths)
    firsts = _first_of_each_pack(lengths, shared, sizes)
    shared[firsts] = 0

    # A node is a token that the previous sequence of its pack does not have already.
    owner, step = expand(lengths - shared)
    depth = shared[owner] + step
    by_depth = np.argsort(depth.astype(np.min_scalar_type(depth.max())), kind="stable")
    keys = (depth * count + owner)[by_depth]

    def node_at(sequence: np.ndarray, position: np.ndarray) -> np.ndarray:
        return by_depth[np.searchsorted(keys, position * count + sequence, "right") - 1]

    parent, forks = np.arange(len(depth)) - (depth > 0), np.flatnonzero((step == 0) & (depth > 0))
    parent[forks] = node_at(owner[forks], depth[forks] - 1)
    nodes = {"ids": ids[starts[owner] + depth], "positions": depth}
    nodes["ends"] = _subtree_ends(depth, parent, by_depth)
    bounds = offsets_of(lengths - shared)[np.append(firsts, count)]
    sequence, position, target = readouts
    return _bucket(nodes, bounds, node_at(np.argsort(order)[sequence], position), target, sizes)


def _shared_with_previous(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the length of each sequence's common prefix with the sequence before it."""
    most = np.minimum(lengths[:-1], lengths[1:])
    differ = np.flatnonzero(ids[ranges(starts[:-1], most)] != ids[ranges(starts[1:], most)])
    offsets = offsets_of(most)
    first = np.append(differ, offsets[-1])[np.searchsorted(differ, offsets[:-1])]
    return np.append(0, np.minimum(first - offsets[:-1], most))


def _first_of_each_pack(lengths: np.ndarray, shared: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Cut where little is shared, before attention over the whole pack grows dear.

    A tree stays within the tokens that the model takes, but for the few branches that must share
    a prefix which fills the window. No position is ever beyond the limit.
    Costs are in tokens. A cut repeats the prefix there, which is squared so that only a word or
    two are ever repeated lightly, and it pads a pack by half a multiple on average.
    """
    total, firsts, first = offsets_of(lengths - shared), [], 0
    cut_cost = np.append(shared, 0) ** 2 + _LENGTH_MULTIPLE / 2
    max_tree_tokens = sizes.max_tokens - sizes.max_tokens % _LENGTH_MULTIPLE
    while first < len(lengths):
        firsts.append(first)
        room = min(_MAX_BRANCH_TOKENS, max(max_tree_tokens - lengths[first], sizes.max_tokens // 4))
        room *= sizes.takes_trees
        stop = np.searchsorted(total, total[first + 1] + room, "right")
        size = total[first + 1 : stop] - total[first] + shared[first]
        first += 1 + int(np.argmin(cut_cost[first + 1 : stop] / size + size / (3 * sizes.hidden)))
    return np.array(firsts)


def _subtree_ends(depth: np.ndarray, parent: np.ndarray, by_depth: np.ndarray) -> np.ndarray:
    """A subtree ends at the next node as deep as its root, or where that of an ancestor ends."""
    ends = np.full(len(depth), len(depth))
    is_level = depth[by_depth[1:]] == depth[by_depth[:-1]]
    ends[by_depth[:-1][is_level]] = by_depth[1:][is_level]
    for _ in range(int(depth.max()).bit_length()):  # Each round doubles the ancestors covered.
        ends, parent = np.minimum(ends, ends[parent]), parent[parent]
    return ends


def _bucket(
    nodes: dict[str, np.ndarray],
    bounds: np.ndarray,
    node: np.ndarray,
    target: np.ndarray,
    sizes: Sizes,
) -> Schedule:
    """Packs of one padded length make a bucket. One without branches needs no mask."""
    size = np.diff(bounds)
    is_tree = nodes["positions"][bounds[1:] - 1] != size - 1
    padded = size + -size % _LENGTH_MULTIPLE
    padded = np.where(is_tree, padded, np.minimum(padded, sizes.max_tokens))
    keys, place = np.unique(node * sizes.vocabulary + target, return_inverse=True)
    node, target = np.divmod(keys, sizes.vocabulary)
    first_readout = np.searchsorted(node, bounds)

    buckets, moved, done = [], np.empty(len(keys), np.int64), 0
    for packs in group_by_length(2 * padded + is_tree):
        length, start = int(padded[packs[0]]), bounds[packs, None]
        steps = np.arange(length)
        is_real = steps < size[packs, None]
        index = np.where(is_real, start + steps, start)  # Padding repeats the root.
        per_token = {}
        if is_tree[packs[0]]:
            ends = np.where(is_real, nodes["ends"][index] - start, steps + 1)
            per_token = {"positions": nodes["positions"][index], "ends": ends}
            per_token = {name: values.astype(np.int32) for name, values in per_token.items()}
        counts = np.diff(first_readout)[packs]
        own = ranges(first_readout[packs], counts)
        cell = node[own] + np.repeat(np.arange(len(packs)) * length - bounds[packs], counts)
        buckets.append(Batch(nodes["ids"][index], cell, np.ones_like(cell), target[own], per_token))
        moved[own], done = done + np.arange(len(own)), done + len(own)
    return Schedule(buckets, moved[place])
