"""Slab tops and weak zones as surfaces of small flat patches, and where a point lies relative to the nearest patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

from pdeinfer.linalg import threads
from pdeinfer.models.mantle.earth.boundaries import Rows, Steps
from pdeinfer.models.mantle.earth.earth import Earth
from pdeinfer.models.mantle.earth.grids import Grid
from pdeinfer.models.mantle.earth.sphere import RADIUS, moved, unit

REACH, NEAR_TRENCH = 2000.0, 150.0  # km from a trench: searched for its slab, and within which that must begin
SHORTEST = 40.0  # km of depth; a profile that ends sooner has only grazed its grid
STEEP = 50.0  # degrees; a grid that ends on a steeper dip has lost the slab's vertical part
ROUNDING = 12.0  # km over which a profile is smoothed
TRENCH_BEND = 300.0  # km of trench that share a direction of descent
FAN = 0.15  # neighbouring profiles drift apart by this share of their length


class Nearest(NamedTuple):
    """Where points lie, in km from the nearest patch."""

    patch: np.ndarray
    below: np.ndarray  # along the patch's normal
    beyond: np.ndarray  # within its plane, from its edge


@dataclass(frozen=True, eq=False)
class Surface(Rows):
    """One row a patch, in km and in the Earth's frame. A slab's normal points into it."""

    centre: np.ndarray
    normal: np.ndarray
    down_dip: np.ndarray
    reach: np.ndarray  # (patches, 2): down the dip, and along the strike
    run: np.ndarray  # from the surface, along the dip
    step: np.ndarray  # of the plate boundary

    @property
    def depth(self) -> np.ndarray:
        return RADIUS - np.linalg.norm(self.centre, axis=1)

    def lifted(self, km: np.ndarray) -> "Surface":
        """Return the surface with each patch moved against its normal."""
        return replace(self, centre=self.centre - km[:, None] * self.normal)

    @cached_property
    def _tree(self) -> KDTree:
        # Sliding midpoints serve points far from the surface ten times as fast as the default's tight boxes.
        return KDTree(self.centre, leafsize=64, balanced_tree=False, compact_nodes=False)

    def nearest(self, points: np.ndarray) -> Nearest:
        """Locate `points` (count, 3) against the patches."""
        patch = self._tree.query(points, workers=threads.COUNT)[1]
        offset, normal, down_dip = points - self.centre[patch], self.normal[patch], self.down_dip[patch]
        along = np.column_stack([np.vecdot(offset, down_dip), np.vecdot(offset, np.cross(normal, down_dip))])
        beyond = np.linalg.norm(np.maximum(np.abs(along) - self.reach[patch], 0), axis=1)
        return Nearest(patch, np.vecdot(offset, normal), beyond)


def slab_tops(earth: Earth) -> Surface | None:
    """A profile down the dip from each step of a trench."""
    steps, spacing = earth.steps, _spacing(earth)
    rows = np.flatnonzero(steps.kind == "trench")
    if not len(rows):
        return None
    across = _directions(steps[rows]) if earth.geometry.dim == 3 else steps.across[rows]
    distance = np.arange(0, REACH, min(spacing, 10.0))
    charted = _charted(earth.slabs, moved(steps.place[rows, None], across[:, None], distance), distance)
    parts = []
    for row, direction, depth in zip(rows.tolist(), across, charted, strict=True):
        profile = _continued(distance, depth, earth.keys.slab_depth) if np.isfinite(depth).any() else np.zeros((1, 2))
        if profile[-1, 1] < SHORTEST:
            profile = _bending(steps.dip[row], steps.depth[row])
        parts.append(_strip(steps, row, direction, profile, spacing))
    return Surface.joined(parts)


def upright(earth: Earth, depths: np.ndarray) -> list[Surface]:
    """Beneath every step that is not a trench's, to its own depth."""
    steps, spacing = earth.steps, _spacing(earth)
    return [
        _strip(steps, row, steps.across[row], np.array([[0, 0], [0, depths[row]]]), spacing)
        for row in np.flatnonzero(steps.kind != "trench").tolist()
    ]


def _spacing(earth: Earth) -> float:
    return float(np.clip(min(each.core for each in set(earth.step_sizes)) / 8, 1.0, 25.0))


def _directions(trenches: Steps) -> np.ndarray:
    """Averaged along the trench: a single step's own is too ragged to follow for a thousand km."""
    gaps = RADIUS * np.linalg.norm(trenches.place[:, None] - trenches.place, axis=-1)
    alike = (trenches.plates[:, None, 0] == trenches.plates[:, 0]) & (trenches.across @ trenches.across.T > 0)
    mean = (alike * trenches.length * np.exp(-((gaps / TRENCH_BEND) ** 2))) @ trenches.across
    return unit(mean - np.vecdot(mean, trenches.place)[:, None] * trenches.place)


def _charted(grids: Sequence[Grid], places: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Depths (profile, distance) from the grid whose slab is shallowest near the trench; NaN where there is none."""
    chosen, least = np.full(places.shape[:2], np.nan), np.full(len(places), NEAR_TRENCH / 2)
    for grid in grids:
        start = np.nan_to_num(grid.at(places[:, distance < NEAR_TRENCH]), nan=np.inf).min(axis=1)
        better = start < least
        chosen[better], least[better] = grid.at(places[better]), start[better]
    return chosen


def _continued(distance: np.ndarray, depth: np.ndarray, bottom: float) -> np.ndarray:
    """(points, 2): distance and depth from the trench on, as far as the grid goes unbroken and downwards."""
    first = int(np.isfinite(depth).argmax())
    deepest = np.fmax.accumulate(depth[first:])
    last = first + int(np.append(depth[first:] > deepest - 2 * ROUNDING, False).argmin())
    ahead, down = distance[first:last], deepest[: last - first]
    down = np.where(ahead < 2 * ROUNDING, np.minimum(down, ahead / 2), down)  # grids begin at the sea floor's depth
    profile = np.vstack([[0, 0], np.column_stack([ahead, down])])
    course = profile[-1] - profile[np.searchsorted(profile[:, 1], 0.8 * profile[-1, 1]) - 1]
    if np.degrees(np.arctan2(course[1], course[0])) > STEEP and NEAR_TRENCH < profile[-1, 1] < bottom:
        profile = np.vstack([profile, profile[-1] + course * (bottom - profile[-1, 1]) / course[1]])
    return profile


def _bending(dip: float, bottom: float) -> np.ndarray:
    """A plate that enters at 10 degrees and bends, with a radius of 300 km, until it has its dip."""
    angles = np.minimum(np.radians(10) + np.arange(0, 2 * REACH) / 300, np.radians(dip))
    profile = np.vstack([[0, 0], np.cumsum(np.column_stack([np.cos(angles), np.sin(angles)]), axis=0)])
    return profile[profile[:, 1] <= max(bottom, NEAR_TRENCH)]


def _strip(steps: Steps, row: int, across: np.ndarray, profile: np.ndarray, spacing: float) -> Surface:
    lengths = np.append(0, np.cumsum(np.linalg.norm(np.diff(profile, axis=0), axis=1)))
    run = np.linspace(0, lengths[-1], max(int(lengths[-1] / spacing) + 1, 2))
    ahead, depth = (np.interp(run, lengths, each) for each in profile.T)
    if (width := ROUNDING / run[1]) > 1:
        ahead, depth = _smoothed(ahead, width), _smoothed(depth, width)
    centre = moved(steps.place[row], across, ahead) * (RADIUS - depth)[:, None]
    down_dip = unit(np.gradient(centre, axis=0))
    normal = np.cross(np.cross(steps.place[row], across), down_dip)
    reach = np.column_stack([np.full(len(run), run[1]), 0.6 * steps.length[row] + FAN * ahead])
    return Surface(centre, normal, down_dip, reach, run, np.full(len(run), row))


def _smoothed(values: np.ndarray, width: float) -> np.ndarray:
    """With both ends kept where they are."""
    margin = int(4 * width) + 1
    return gaussian_filter1d(np.pad(values, margin, "reflect", reflect_type="odd"), width)[margin:-margin]
