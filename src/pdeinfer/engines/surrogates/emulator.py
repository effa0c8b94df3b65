"""A model between the points at which it was solved, by gradient-enhanced kriging of its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdeinfer.engines.surrogates.kriging import Kriging
from pdeinfer.engines.surrogates.surrogate import Surrogate
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.functionals import through_points
from pdeinfer.posterior.model import (
    Array,
    Constants,
    Cost,
    ForwardModel,
    Observable,
    Observables,
    Product,
    Traits,
    observables_of,
)
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.algebra import call
from pdeinfer.symbolic.calculus import expand, leaves
from pdeinfer.symbolic.expression import Field
from pdeinfer.symbolic.functionals import means_as_fields, means_in

_AT_ONCE = 1000  # latent vectors
_FAR = 6.0  # times the reach of a Gaussian posterior
_FEWEST = 9  # training points


class _Part(NamedTuple):
    """A kriging in some of the latents."""

    used: np.ndarray  # a mask
    kriging: Kriging


class _Regression(NamedTuple):
    observables: Sequence[Observable]
    columns: list[dict[Field, slice]]  # for each observable, where each of its fields is
    coefficients: list[tuple[_Part, np.ndarray]]  # (features, its columns), for each part that has any
    order: np.ndarray  # that sorts the columns of all parts


@jax.tree_util.register_static  # so that its arrays keep double precision, which the kriging needs
@dataclass(frozen=True, eq=False)
class Emulator(Surrogate):
    """Only the fields and the fitted rows' means are interpolated; the expression around them is exact.

    What depends on only some of the latents, as one experiment does, is interpolated by one of the `parts`.
    """

    statement: Statement
    kriging: Kriging
    parts: Sequence[_Part] = ()

    @staticmethod
    def trained(model: ForwardModel, statement: Statement, points: np.ndarray, whiten: Product) -> "Emulator":
        """Return the emulator on these training points, with length scales that suit the whitened fitted rows.

        Points very far from the first one's fit would blur it, and are left out. Less far ones keep it from seeing a
        good fit where there is none.
        """
        values, gradients = map(whiten, _solved(model, points, None))
        away = np.linalg.norm(values - values[0], axis=1)
        kept = away <= max(_FAR * (2 + model.size**0.5), np.sort(away)[: max(len(away) // 2, _FEWEST)][-1])
        points, values, gradients = points[kept], values[kept], gradients[kept]
        needs, parts = gradients.any(axis=0).T, []
        for used in np.unique(needs, axis=0) if len(points) > _FEWEST else ():
            within, around = (needs <= used).all(axis=1), (needs >= used).all(axis=1)
            if used.any() and not used.all() and within[around].all():
                own = points[:, used], values[:, within], gradients[:, used][..., within]
                parts.append(_Part(used, Kriging.suited_to(*own)))
        return Emulator(model, statement, Kriging.suited_to(points, values, gradients), parts)

    @staticmethod
    def restored(model: ForwardModel, statement: Statement, state: Mapping[str, np.ndarray]) -> "Emulator":
        """Return the emulator that `state` was taken from. The model has restored its own solves."""

        def kriging(used: np.ndarray | slice, name: str) -> Kriging:
            metric, (roughness,) = state[f"metric{name}"], state[f"roughness{name}"]
            return Kriging(state["latents"][:, used], metric, float(roughness), state.get(f"warps{name}", 0.0))

        parts = [_Part(used > 0, kriging(used > 0, f".{k}")) for k, used in enumerate(state.get("parts", ()))]
        return Emulator(model, statement, kriging(slice(None), ""), parts)

    @property
    def traits(self) -> Traits:
        return replace(self.model.traits, cost=Cost.SOLVE, thread_safe=True, mode_tolerance=0.0)

    def regress(self, observables: Observables, constants: Constants) -> _Regression:
        """Constants that change the fields take one new solve at each training point."""
        asked = observables_of(self.statement.tables) if observables is None else observables
        observables, fields, columns, count = [], [], list[dict[Field, slice]](), 0
        for observable in asked:
            expression, means = means_as_fields(expand(observable.expression))
            observables.append(observable._replace(expression=expression))
            columns.append({})
            for leaf in sorted((each for each in leaves(expression) if isinstance(each, Field)), key=repr):
                read = call("log", leaf) if self._is_logarithmic(leaf) else means.get(leaf, leaf)
                fields.append(observable._replace(expression=read))
                columns[-1][leaf] = slice(count, count := count + len(observable.points))
        values, gradients = _solved(self.model.with_constants(constants), self.kriging.points, fields)
        if count and np.isnan(values).all(axis=1).any():
            raise InferenceError(f"the {self.traits.name} model could not be solved under the changed constants")
        parts = [*self.parts, _Part(np.ones(self.size, bool), self.kriging)]
        owners = np.argmax([~gradients[:, ~part.used].any(axis=(0, 1)) for part in parts], axis=0)
        coefficients = [
            (part, part.kriging.coefficients(values[:, own], gradients[:, part.used][..., own]))
            for number, part in enumerate(parts)
            if (own := owners == number).any()
        ]
        return _Regression(observables, columns, coefficients, np.argsort(np.argsort(owners, kind="stable")))

    def _is_logarithmic(self, leaf: Field) -> bool:
        return leaf.name in self.model.traits.logarithmic

    def _rows(self, latents: Array, regression: _Regression, constants: Constants, xp: Any) -> Array:
        rows, prior = [xp.empty((len(latents), 0))], self.prior.with_constants(constants)
        by_part = [part.kriging.features(latents[:, part.used], xp) @ own for part, own in regression.coefficients]
        fields = xp.hstack(rows + by_part)[:, regression.order]
        for (expression, points, side), columns in zip(regression.observables, regression.columns, strict=True):
            own = {
                leaf: xp.exp(fields[:, part].clip(max=300)) if self._is_logarithmic(leaf) else fields[:, part]
                for leaf, part in columns.items()
            }
            binding = prior.bind(self.statement, latents, expression, points, side).with_symbols(own)
            rows.append(xp.broadcast_to(binding.evaluate(expand(expression), xp), (len(latents), len(points))))
        return xp.hstack(rows)

    def forward(self, latent: Array) -> Array:
        """Return the fitted rows, traceably."""
        return self._rows(jnp.asarray(latent, float)[None], self.regression(None), None, jnp)[0].astype(latent.dtype)

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        if observables and means_in(*(each.expression for each in observables)):
            return through_points(lambda own: self.observe(latents, own, constants), observables, self.statement)
        regression, batches = (
            self.regression(observables, constants),
            np.array_split(latents, 1 + len(latents) // _AT_ONCE),
        )
        return np.vstack([self._rows(batch, regression, constants, np) for batch in batches])

    def describe(self) -> dict[str, Any]:
        return self.model.describe() | {"solves_emulated_from": len(self.kriging.points)}

    def state(self) -> dict[str, np.ndarray]:
        state = self.model.state() | {"latents": self.kriging.points}
        for name, each in {"": self.kriging, **{f".{k}": part.kriging for k, part in enumerate(self.parts)}}.items():
            warps, roughness = np.zeros(len(each.metric)) + each.rates, np.array([each.roughness])
            state |= {f"metric{name}": each.metric, f"roughness{name}": roughness, f"warps{name}": warps}
        return state | ({"parts": np.array([part.used for part in self.parts], int)} if self.parts else {})


def _solved(model: ForwardModel, points: np.ndarray, observables: Observables) -> tuple[np.ndarray, np.ndarray]:
    """The values (points, rows) and their derivatives (points, latent, rows)."""
    if observables != []:
        model.solve_ahead(points, tangents=True)
    linear = [model.linearize(point, observables) for point in points]
    return np.array([each.value for each in linear]), np.array([each.jvp(np.eye(model.size)) for each in linear])
