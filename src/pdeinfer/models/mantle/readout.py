"""From latents to the flow's parameters, and from its readings to any expression that a user asks for."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pdeinfer.models.mantle.layout import Layout
from pdeinfer.posterior.model import Array, Constants, Observable
from pdeinfer.posterior.prior.scalars import Unknowns
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Field

_NUDGE = 1e-5


class Symbols:
    def __init__(self, statement: Statement, constants: Constants = None) -> None:
        assert statement.earth is not None
        self.statement, self.earth, self.unknowns = statement, statement.earth, Unknowns.of(statement)
        self.constants = {**statement.constants, **(constants or {})}

    def values(self, latents: Array) -> dict[str, Any]:
        """Constants, and unknowns as columns (count, 1)."""
        return self.constants | {name: each[:, None] for name, each in self.unknowns.values(latents).items()}

    def parameters(self, latents: np.ndarray) -> np.ndarray:
        """(count, parameters), in their usual units."""
        symbols = self.values(latents)
        values = calculus.evaluate_all(list(self.earth.parameters.values()), lambda leaf: symbols[leaf.name])
        return np.hstack([np.broadcast_to(each, (len(latents), 1)) for each in values], dtype=float)

    def log_slopes(self, latent: np.ndarray) -> np.ndarray:
        """(latent, parameters)."""
        return _differences(np.log(self.parameters(_around(latent))))


class Readout:
    """Requests, as functions of the few combinations of readings that they need: `readings @ picking`."""

    def __init__(self, symbols: Symbols, layout: Layout, observables: Sequence[Observable]) -> None:
        self.symbols, self.layout, self.observables = symbols, layout, observables
        self._slices: list[dict[Field, slice]] = []
        blocks, count = [sparse.csr_array((0, layout.size))], 0
        for observable in observables:
            self._slices.append({})
            for leaf in sorted(calculus.leaves(observable.expression), key=repr):
                if isinstance(leaf, Field):
                    blocks.append(layout.picking(leaf.name, observable.points))
                    self._slices[-1][leaf] = slice(count, count := count + len(observable.points))
        self.picking = sparse.vstack(blocks, format="csr").T

    def values(self, latents: Array, picked: Array, xp: Any = np) -> list[Array]:
        """One array (count, points) for each observable."""
        symbols, axes, values = self.symbols.values(latents), self.symbols.statement.domain.names, []
        for observable, slices in zip(self.observables, self._slices, strict=True):
            known = symbols | dict(zip(axes, observable.points.T, strict=True))
            for leaf, part in slices.items():
                known[leaf.name] = (
                    xp.exp(picked[:, part].clip(max=300)) if self.layout.is_logarithmic(leaf.name) else picked[:, part]
                )
            value = calculus.evaluate(observable.expression, lambda leaf, known=known: known[leaf.name], xp)  # type: ignore[misc]
            values.append(xp.broadcast_to(value, (len(latents), len(observable.points))))
        return values

    def rows(self, latents: Array, picked: Array, xp: Any = np) -> Array:
        return xp.hstack([xp.empty((len(latents), 0)), *self.values(latents, picked, xp)])

    def slopes(self, latent: np.ndarray, picked: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """The partial derivatives of the rows: by the latents (latent, rows), and by what is picked (picks, rows)."""
        by_latent = _differences(self.rows(_around(latent), picked[None]))
        row, leaf = self._places
        # A row needs each field at its own point alone, so one nudge serves all points.
        steps = _NUDGE * np.maximum(np.abs(picked), 1e-3)
        nudges = steps * (leaf == np.arange(leaf.max(initial=-1) + 1)[:, None])
        above, below = (self.rows(np.tile(latent, (len(nudges), 1)), picked + sign * nudges) for sign in (1, -1))
        entries = (above - below)[leaf, row] / (2 * steps), (np.arange(len(picked)), row)
        return by_latent, sparse.csr_array(entries, (len(picked), by_latent.shape[1]))

    @cached_property
    def _places(self) -> np.ndarray:
        """For each pick, its row, and which of its observable's fields it is."""
        places, first = [np.zeros((2, 0), int)], 0
        for observable, slices in zip(self.observables, self._slices, strict=True):
            rows, first = first + np.arange(len(observable.points)), first + len(observable.points)
            places += [np.stack([rows, np.full_like(rows, number)]) for number in range(len(slices))]
        return np.hstack(places)


def _around(latent: np.ndarray) -> np.ndarray:
    return latent + _NUDGE * np.vstack([np.eye(len(latent)), -np.eye(len(latent))])


def _differences(around: np.ndarray) -> np.ndarray:
    return np.subtract(*np.split(around, 2)) / (2 * _NUDGE)
