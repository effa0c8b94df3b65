"""Nested dissection: halve the cells again and again, and eliminate each value where its cells first come together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_PER_LEAF = 16  # nodal values
_CHOSEN_LEVELS, _SHARES = 10, (0.5, 0.35, 0.65)


class Tree(NamedTuple):
    """Fronts, children before parents. A front lists the values that it eliminates, then those that it passes on."""

    members: np.ndarray
    starts: np.ndarray  # of each front in `members`
    pivots: np.ndarray
    children: np.ndarray  # how many


def _halves(dofs: np.ndarray, places: np.ndarray, depth: int) -> np.ndarray:
    """Each cell's leaf, whose bits say on which side of each cut it lies.

    The first cuts decide the cost, and are the sparsest of several. The later ones halve the widest extent.
    """
    leaf, cells, uncut = np.zeros(len(places), int), np.arange(len(places)), np.ones(dofs.max() + 1, bool)
    for level in range(depth):
        _, group, counts = np.unique(leaf, return_inverse=True, return_counts=True)
        if level < _CHOSEN_LEVELS:
            sides = [side for along in places.T for side in _cuts(along, group, counts, _SHARES)]
            side = _sparsest(np.array(sides), dofs, uncut, group, counts)
            uncut &= ~_shared(side, dofs)
        else:
            starts, grouped = np.cumsum(counts) - counts, places[np.argsort(group, kind="stable")]
            widths = np.maximum.reduceat(grouped, starts) - np.minimum.reduceat(grouped, starts)
            (side,) = _cuts(places[cells, widths.argmax(axis=1)[group]], group, counts, [0.5])
        leaf = 2 * leaf + side
    return leaf


def _cuts(along: np.ndarray, group: np.ndarray, counts: np.ndarray, shares: Sequence[float]) -> list[np.ndarray]:
    """For each share, which cells lie beyond that share of their group."""
    starts, ordered = np.cumsum(counts) - counts, along[np.lexsort((along, group))]
    highest = ordered[starts + counts - 1][group]
    limits = (ordered[starts + (share * (counts - 1)).astype(int)][group] for share in shares)
    return [np.where(limit < highest, along > limit, along >= limit) for limit in limits]


def _shared(side: np.ndarray, dofs: np.ndarray) -> np.ndarray:
    """Which values have cells on both sides."""
    touched = np.zeros((2, dofs.max() + 1), bool)
    touched[side.astype(int)[:, None], dofs] = True
    return touched[0] & touched[1]


def _sparsest(
    sides: np.ndarray, dofs: np.ndarray, uncut: np.ndarray, group: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """For each group, the one of `sides` that separates the most pairs of cells for each value that it cuts."""
    owner = np.zeros(len(uncut), int)
    owner[dofs] = group[:, None]
    beyond = np.array([np.bincount(group, side) for side in sides])
    cut = np.array([np.bincount(owner[_shared(side, dofs) & uncut], minlength=len(counts)) for side in sides])
    return sides[np.argmax(beyond * (counts - beyond) / (cut + 1), axis=0)[group], np.arange(len(group))]


def dissect(dofs: np.ndarray, places: np.ndarray) -> Tree:
    """The elimination tree, from the `dofs` (cells, per cell) that cells couple and their `places` (cells, axes)."""
    count = int(dofs.max()) + 1
    depth = max(0, min(round(math.log2(count / _PER_LEAF)), math.ceil(math.log2(len(dofs)))))
    leaf = np.broadcast_to(_halves(dofs, places, depth)[:, None], dofs.shape).ravel()
    lowest, highest = np.full(count, 2**depth), np.zeros(count, int)
    np.minimum.at(lowest, dofs.ravel(), leaf)
    np.maximum.at(highest, dofs.ravel(), leaf)
    heights = np.frexp(lowest ^ highest)[1].astype(int)

    def name(leaf: np.ndarray, height: np.ndarray | int) -> np.ndarray:
        """Of a leaf's ancestor. Names sort children before parents."""
        return (leaf | (2**height - 1)) * (depth + 1) + height

    owners = name(lowest, heights)
    order = np.argsort(owners, kind="stable")
    keys, rank = [], np.argsort(order)[dofs.ravel()]
    for height in range(depth + 1):
        pairs = np.sort((leaf | (2**height - 1)) * count + rank)  # several times faster than np.unique's hashing
        leaf, rank = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)
        keys.append(name(leaf, height) * count + rank)
        passed = heights[order[rank]] > height
        leaf, rank = leaf[passed], rank[passed]
    fronts, ranks = np.divmod(np.sort(np.concatenate(keys)), count)
    names, starts, sizes = np.unique(fronts, return_index=True, return_counts=True)
    pivots = np.bincount(np.searchsorted(names, owners), minlength=len(names))
    last, levels = np.divmod(names[sizes > pivots], depth + 1)
    children = np.bincount(np.searchsorted(names, name(last, levels + 1)), minlength=len(names))
    return Tree(order[ranks], np.append(starts, len(ranks)), pivots, children)
