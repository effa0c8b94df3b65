"""From latents to the flow's parameters, and from its readings to any expression that a user asks for."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from pdeinfer.models.mantle.earth.earth import MantleStatement
from pdeinfer.models.mantle.layout import ReadingLayout
from pdeinfer.posterior.model import Constants, Observable
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.binding import Binding
from pdeinfer.symbolic.expression import Expression, Field, Parameter

_LARGEST_LOGARITHM = 300


class Symbols:
    """The flow's parameters, which are expressions in the constants and the unknowns."""

    def __init__(self, statement: Statement, constants: Constants = None) -> None:
        assert isinstance(statement, MantleStatement)
        self.statement = statement
        self.earth = statement.earth
        self.prior = Prior.of(statement).with_constants(constants)

    def parameters(self, latents: np.ndarray) -> np.ndarray:
        """Return the parameters (count, parameters), in their usual units."""
        values = calculus.evaluate_all(list(self.earth.parameters.values()), Binding({}, self.prior(latents), {}))
        return np.hstack([np.broadcast_to(each, (len(latents), 1)) for each in values], dtype=float)

    def log_jacobian(self, latent: np.ndarray) -> np.ndarray:
        """Return the derivatives of the parameters' logarithms, (latent, parameters)."""
        binding = Binding({}, self.prior(latent), {})
        by_unknowns = np.vstack([self.by_unknowns(each, binding, 1) for each in self.earth.parameters.values()])
        return self.prior.vjp(latent, by_unknowns).T / self.parameters(latent[None])

    def by_unknowns(self, expression: Expression, binding: Binding, points: int) -> np.ndarray:
        """Return an expression's partial derivatives in the unknowns' values, (points, unknowns)."""
        partials = np.zeros((points, len(self.prior.names)))
        for index, name in enumerate(self.prior.names):
            partials[:, index] = binding.evaluate(calculus.differentiate(expression, Parameter(name)))
        return partials


class Readout:
    """Observables, as functions of the few combinations of readings that they need: `readings @ picking`."""

    def __init__(self, symbols: Symbols, layout: ReadingLayout, observables: Sequence[Observable]) -> None:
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

    def rows(self, latents: np.ndarray, picked: np.ndarray) -> np.ndarray:
        """Return the observables' values (count, rows), from what is picked (count, picks)."""
        values = [
            np.broadcast_to(binding.evaluate(observable.expression), (len(latents), len(observable.points)))
            for observable, _, binding in self._bound(latents, picked)
        ]
        return np.hstack([np.empty((len(latents), 0)), *values])

    def partials(self, latent: np.ndarray, picked: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the rows' partial derivatives by the latents (latent, rows), and by what is picked (picks, rows)."""
        by_unknowns, first = [np.zeros((0, len(latent)))], 0
        entries, rows = np.zeros(len(picked)), np.zeros(len(picked), int)  # each pick enters one row
        for (expression, points, _), slices, binding in self._bound(latent, picked):
            by_unknowns.append(self.symbols.by_unknowns(expression, binding, len(points)))
            for leaf, part in slices.items():
                inner = binding(leaf) if self.layout.is_logarithmic(leaf.name) else 1.0
                entries[part] = inner * binding.evaluate(calculus.differentiate(expression, leaf))
                rows[part] = first + np.arange(len(points))
            first += len(points)
        by_picks = sparse.csr_array((entries, (np.arange(len(picked)), rows)), (len(picked), first))
        return self.symbols.prior.vjp(latent, np.vstack(by_unknowns)).T, by_picks

    def _bound(
        self, latents: np.ndarray, picked: np.ndarray
    ) -> Iterator[tuple[Observable, dict[Field, slice], Binding]]:
        parameters = self.symbols.prior(latents)
        for observable, slices in zip(self.observables, self._slices, strict=True):
            fields = {leaf: picked[..., part] for leaf, part in slices.items()}
            for leaf in slices:
                if self.layout.is_logarithmic(leaf.name):
                    fields[leaf] = np.exp(fields[leaf].clip(max=_LARGEST_LOGARITHM))
            binding = self.symbols.statement.bind(observable.points)
            yield observable, slices, binding.with_parameters(parameters).with_symbols(fields)
