"""The mantle's temperature, buoyancy and weak zones at any point, from the Earth data."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import erfc, ndtr, owens_t

from pdeinfer.models.mantle.earth.earth import Earth
from pdeinfer.models.mantle.earth.sphere import RADIUS, moved, unit
from pdeinfer.models.mantle.surfaces import Surface, slab_tops, upright

SURFACE_TEMPERATURE, TEMPERATURE_DROP = 273.0, 1400.0  # K
DENSITY, EXPANSIVITY, GRAVITY = 3300.0, 2e-5, 9.81  # SI
DIFFUSIVITY = 31.56  # km^2/Myr, which is 1e-6 m^2/s
YOUNGEST, OLDEST, REFERENCE_AGE = 0.5, 100.0, 60.0  # Myr; plates thicken no further than the oldest
SLOWEST = 20.0  # mm/yr; slabs sank at least this fast, whatever their trench does today
DENSITY_PER_SPEED = 0.2  # d ln(density) / d ln(shear-wave speed)
PLATE_THICKNESS = 100.0  # km
SLAB_END = 30.0  # km over which a slab fades beyond its edge
BLUR = 0.15  # of the finest cell: a slab is spread at least so far, so that a coarse mesh carries all its weight


class TemperatureDeficit(NamedTuple):
    """Deficits of temperature, over `TEMPERATURE_DROP`. They add up."""

    plates: np.ndarray
    slabs: np.ndarray
    deep: np.ndarray


class Weakness(NamedTuple):
    """Where points lie against the weak zones."""

    zone: np.ndarray  # the nearest
    gap: np.ndarray  # km from its core
    normal: np.ndarray  # in the mesh's axes


def half_space(depth: np.ndarray, age: np.ndarray | float) -> np.ndarray:
    """Return the temperature deficit by the half-space cooling model."""
    return erfc(depth / (2 * np.sqrt(DIFFUSIVITY * age)))


def sunken_half_space(below_top: np.ndarray, age: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """`half_space`, with warm mantle above it, after heat has diffused over the distance `spread` (one sd)."""
    own = np.sqrt(2 * DIFFUSIVITY * age)
    both = np.hypot(own, spread)
    return ndtr(below_top / spread) - ndtr(below_top / both) + 2 * owens_t(below_top / both, own / spread)


@dataclass(frozen=True, eq=False)
class Structure:
    """Points are (count, dim), in km along the mesh's axes. `widening` stretches every weak zone."""

    earth: Earth
    widening: float = 1.0

    @property
    def core(self) -> float:
        return self.widening * self.earth.sizes.core

    @property
    def flank(self) -> float:
        """The sd of the Gaussian by which weakness fades beside the core."""
        return (self.widening * self.earth.sizes.width - self.core) / 2

    def deficit(self, points: np.ndarray) -> TemperatureDeficit:
        """Return how much colder than the mantle each point is."""
        earth, inside = self.earth, points @ self.earth.geometry.basis
        places, depth = unit(inside), RADIUS - np.linalg.norm(inside, axis=1)
        plates, deep = half_space(depth, self._ages(places)), np.zeros(len(points))
        if earth.tomography is not None and earth.keys.tomography is not None:
            rows = (depth > earth.keys.tomography.below) & (depth <= earth.keys.tomography.above)
            anomaly = np.nan_to_num(earth.tomography.at(places[rows], depth[rows])) / 100
            deep[rows] = DENSITY_PER_SPEED * anomaly / (EXPANSIVITY * TEMPERATURE_DROP)
        return TemperatureDeficit(plates, np.maximum(self._slabs(inside) - plates, 0), deep)

    def weakness(self, points: np.ndarray) -> Weakness:
        """Locate `points` against the weak zones."""
        basis, cores = self.earth.geometry.basis, self._cores
        patch, below, beyond = cores.nearest(points @ basis)
        gap = np.hypot(np.maximum(np.abs(below) - self.core / 2, 0), beyond)
        return Weakness(self.earth.zone_of_step[cores.step[patch]], gap, cores.normal[patch] @ basis.T)

    def from_slabs(self, points: np.ndarray) -> np.ndarray:
        """Return each point's distance from the nearest slab, in km."""
        if self._tops is None:
            return np.full(len(points), np.inf)
        _, below, beyond = self._tops.nearest(points @ self.earth.geometry.basis)
        return np.hypot(np.maximum(np.abs(below - PLATE_THICKNESS / 2) - PLATE_THICKNESS / 2, 0), beyond)

    def _ages(self, places: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(self.earth.age.at(places), nan=self.earth.keys.continent_age), YOUNGEST, OLDEST)

    @cached_property
    def _tops(self) -> Surface | None:
        return slab_tops(self.earth)

    @cached_property
    def _cores(self) -> Surface:
        """A trench's lies on the slab. Any other reaches through the plates beside it. None cuts into a slab."""
        steps, deepest, width = self.earth.steps, self.earth.sizes.depth, self.core + 2 * self.flank
        beside = self._ages(moved(steps.place, steps.across, np.array([[-width], [0], [width]]))).max(axis=0)
        parts = upright(self.earth, np.minimum(3 * np.sqrt(DIFFUSIVITY * beside) + width, deepest))
        if (tops := self._tops) is None:
            return Surface.joined(parts)
        if parts:
            others = Surface.joined(parts)
            clear = self.from_slabs(others.centre @ self.earth.geometry.basis.T) > 0
            parts = [others[clear | (others.run == 0)]]
        return Surface.joined([*parts, tops[tops.depth <= deepest].lifted(self.core / 2)])

    def _slabs(self, inside: np.ndarray) -> np.ndarray:
        if (tops := self._tops) is None:
            return np.zeros(len(inside))
        steps = self.earth.steps
        seaward = self.earth.age.at(moved(steps.place, steps.across, -np.arange(25.0, 400, 25)[:, None]))
        ages = seaward[np.isfinite(seaward).argmax(axis=0), np.arange(len(steps))]
        ages = np.clip(np.nan_to_num(ages, nan=self.earth.keys.continent_age), YOUNGEST, OLDEST)
        patch, below, beyond = tops.nearest(inside)
        step = tops.step[patch]
        time = tops.run[patch] / np.maximum(steps.rate[step], SLOWEST)
        blur = BLUR * self.widening * self.earth.sizes.finest
        spread = np.sqrt(2 * DIFFUSIVITY * time + blur**2)
        return sunken_half_space(below, ages[step], spread) * np.exp(-((beyond / max(SLAB_END, blur)) ** 2) / 2)
