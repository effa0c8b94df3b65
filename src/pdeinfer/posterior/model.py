"""`ForwardModel`, which every model is, and the further abilities that one may have.

A model's latent vector has a standard normal prior. The scalar unknowns come first, in the order of the statement;
unknown functions and the model's own coefficients follow.
Noise parameters are not the model's business. A failed solve gives NaN.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from operator import matmul
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.solve_cache import SolveCache
from pdeinfer.problem.statement import Side, Table
from pdeinfer.symbolic.algebra import Array as Array
from pdeinfer.symbolic.calculus import at_rows
from pdeinfer.symbolic.expression import Expression

if TYPE_CHECKING:
    from pdeinfer.posterior.prior.prior import Prior

type Product = Callable[[np.ndarray], np.ndarray]  # a linear map that takes and gives one vector a row
type Constants = Mapping[str, float] | None  # in place of the stated ones
type Observables = Sequence[Observable] | None  # None stands for the rows of all fitted tables

FEW_DRAWS = 16  # a call with no more is solved tightly, and never interpolated in a result
_DIFFERENCE_STEP = 1e-3  # long enough to ignore a solver's tolerance


class Observable(NamedTuple):
    """An expression at `points`, shaped (count, axes). Its normals are those of `side`."""

    expression: Expression
    points: np.ndarray
    side: Side | None = None

    def at_rows(self, rows: Any) -> "Observable":
        """Return it at some of its points: a mask, a slice or indices."""
        return self._replace(expression=at_rows(self.expression, rows), points=self.points[rows])


def observables_of(tables: Iterable[Table]) -> list[Observable]:
    """Return what each table measures."""
    return [Observable(table.expression, table.points, table.side) for table in tables]


def key_of(observables: Observables, constants: Constants = None) -> tuple:
    """Return a hashable value that is equal for equal questions."""
    places = ((each.expression, each.side, np.asarray(each.points).tobytes()) for each in observables or ())
    return observables is None, *places, *(constants or {}).items()


def by_observable(values: np.ndarray, observables: Sequence[Observable]) -> list[np.ndarray]:
    """Split values (..., rows) into each observable's own."""
    ends = np.cumsum([len(observable.points) for observable in observables])
    return np.split(values, ends[:-1], axis=-1) if observables else []


@dataclass(frozen=True)
class Linearization:
    """Observed values at one latent vector, and products with their Jacobian J. Both take one vector a row."""

    value: np.ndarray
    jvp: Product  # (count, latent) -> (count, rows)
    vjp: Product  # (count, rows) -> (count, latent)
    jacobian: Callable[[], np.ndarray] | None = None  # all of J, (rows, latent), where that beats products
    # hessian(weights, metric) is the product v -> J' metric(J v) + sum_i weights[i] (Hessian of row i) v.
    hessian: Callable[[np.ndarray, Product], Product] | None = None
    # nearby(latent, tolerance=...) is the linearization at another latent, where a solve is quicker from this solution.
    nearby: "Callable[..., Linearization] | None" = None

    # J as the product of a sparse (rows, k) and a dense (k, latent) matrix, where k may be far less than the rows.
    factors: Callable[[], tuple[Any, np.ndarray]] | None = None

    @staticmethod
    def dense(value: np.ndarray, jacobian: Callable[[], np.ndarray]) -> "Linearization":
        """Return the linearization whose products go through the whole Jacobian."""
        return Linearization(value, lambda v: v @ jacobian().T, lambda w: w @ jacobian(), jacobian)

    @staticmethod
    def factored(value: np.ndarray, factors: Callable[[], tuple[Any, np.ndarray]], vjp: Product) -> "Linearization":
        """Return the linearization whose Jacobian is the product of two `factors`."""
        return Linearization(
            value, lambda v: v @ factors()[1].T @ factors()[0].T, vjp, lambda: matmul(*factors()), factors=factors
        )


class Cost(IntEnum):
    """What one draw costs a model."""

    FORMULA = 0  # no equation is solved
    SOLVE = 1  # a solve, which many draws can share out or vectorise
    CALL = 2  # a run of another program, one draw at a time
    SECONDS = 3  # so long that no sampler can afford it


@dataclass(frozen=True, eq=False)
class Traits:
    """Plain facts about a model, by which engines suit themselves to it."""

    name: str  # for messages, and to restore it from a result; never to be tested
    cost: Cost = Cost.SOLVE
    work: float = 0.0  # of one solve, where it is known: about its nodal values, weighted by their cost
    batched: bool = True  # whether many draws at once cost far less than one by one
    start: np.ndarray | None = None  # a latent vector that fits the data, if one is known
    differentiable: bool = True  # else `linearize` takes finite differences
    thread_safe: bool = False
    restatable: bool = False  # whether its `state` also restores it for other inputs, or with a later end
    separate_tables: tuple[tuple[int, ...], ...] = ()  # sets of fitted tables, by index, that can be solved apart
    near_fit_only: bool = False  # too slow or too rough at draws of the prior, for a search for modes or a plot
    overparameterised: bool = False  # as a network is: each mode has countless copies, and zero is a saddle point
    linear: bool = False  # whether the fields are linear in the latents
    collocated: bool = False  # whether it meets the equations on a fixed basis, and has `residuals`
    own_quadrature: bool = False  # whether refining it refines the quadrature of observed means
    cost_per_row: bool = False  # whether time and memory grow with rows * latents
    logarithmic: frozenset[str] = frozenset()  # positive fields that span decades, to interpolate in the logarithm
    emulated: bool = False  # whether it is sampled on an emulator, for which it solves a tangent for each latent
    dear_tangents: bool = False  # whether those for all latents together take far longer than a solve and its adjoint
    level_sets: bool = False  # whether it has edges that move with unknown functions, which `blurred` widens
    mode_tolerance: float = 0.0  # the least gain in log density that can be told from the solver's error

    def blas_threads(self) -> AbstractContextManager[object]:
        """Return the limit on BLAS's threads under which the model solves. A user's own program keeps its setting."""
        from pdeinfer import blas

        return nullcontext() if self.cost == Cost.CALL else blas.with_spare_cores()


class ForwardModel:
    """A map from latents to the values of expressions in the fields. Subclasses define the first four members."""

    @cached_property  # so that a subclass may assign it
    def prior(self) -> "Prior":
        """The map from the first latents to the scalar unknowns and the unknown functions."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        """What engines may assume."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The length of the latent vector."""
        raise NotImplementedError

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        """Map latents (count, size) to values (count, rows): each observable at its points, one after another."""
        raise NotImplementedError

    def observe_each(
        self, latents: np.ndarray, observables: Sequence[Observable], constants: Constants = None
    ) -> list[np.ndarray]:
        """Return one array (count, points) for each observable."""
        return by_observable(self.observe(latents, observables, constants), observables) if observables else []

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        """Return the observed values at `latent` with their derivatives; by default from central differences."""
        value = self.observe(latent[None], observables)[0]

        @cache
        def jacobian() -> np.ndarray:
            steps = _DIFFERENCE_STEP * np.eye(self.size)
            around = self.observe(latent + np.vstack([steps, -steps]), observables)
            above, below = np.split((around - value) / _DIFFERENCE_STEP, 2)
            one_sided = np.where(np.isfinite(above), above, -below)
            return np.nan_to_num(np.where(np.isfinite(above - below), (above - below) / 2, one_sided)).T

        return Linearization.dense(value, jacobian)

    def observing(self, observables: Sequence[Observable]) -> "ForwardModel":
        """Return the same map from latents to fields, with these in place of the fitted rows."""
        return Observing(self, observables)

    def with_constants(self, constants: Constants) -> "ForwardModel":
        """Return the model of the same latents under other constants."""
        return _Changed(self, constants) if constants else self

    def blurred(self, width: float) -> "ForwardModel":
        """Return the model with the edges of its level sets wider by so many of their prior sd."""
        return self

    def halved(self, times: int) -> "ForwardModel":
        """Return the model with its cells halved so often, if its mesh is the user's to state; else itself."""
        return self

    def keeping_solves(self, cache: SolveCache, spread: Callable[..., Any] | None) -> AbstractContextManager[object]:
        """Return the context in which costly solves go into `cache`, and through `Workers.as_completed` if given."""
        return nullcontext()

    def solve_ahead(self, latents: np.ndarray, stop: Callable[[], bool] = bool, *, tangents: bool = False) -> None:
        """Take notice that these latents will be asked for, one by one. A costly model solves them until `stop()`."""

    def residuals(self, latents: np.ndarray, points: np.ndarray, constants: Constants = None) -> np.ndarray:
        """Return the most that an equation misses at each point, as a share of its terms, on average over `latents`."""
        raise NotImplementedError

    def checks(self, latents: np.ndarray) -> list[Check]:
        """Return what the model knows of its own soundness, for the posterior that `latents` represent."""
        return []

    def describe(self) -> dict[str, Any]:
        """Return what the model chose (sizes, default priors), as JSON values for the user to read."""
        return {}

    def state(self) -> dict[str, np.ndarray]:
        """Return the arrays from which the model's `restore` rebuilds this same map from latents to fields."""
        return {}


@dataclass(frozen=True, eq=False)
class Wrapper(ForwardModel):
    """The same model, without its further abilities. Subclasses change one thing about it."""

    model: ForwardModel

    @cached_property
    def prior(self) -> "Prior":
        return self.model.prior

    @property
    def traits(self) -> Traits:
        return self.model.traits

    @property
    def size(self) -> int:
        return self.model.size

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return self.model.observe(latents, observables, constants)

    def checks(self, latents: np.ndarray) -> list[Check]:
        return self.model.checks(latents)

    def describe(self) -> dict[str, Any]:
        return self.model.describe()

    def state(self) -> dict[str, np.ndarray]:
        return self.model.state()


def layers_of(model: ForwardModel) -> list[ForwardModel]:
    """Return the model and those that it wraps, down to the one that solves."""
    return [model, *layers_of(model.model)] if isinstance(model, Wrapper) else [model]


@dataclass(frozen=True, eq=False)
class Observing(Wrapper):
    """A model that was built on other rows, and holds nothing for those that it now fits."""

    fitted: Sequence[Observable]

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return self.model.observe(latents, self.fitted if observables is None else observables, constants)

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        return self.model.linearize(latent, self.fitted if observables is None else observables)

    def observing(self, observables: Sequence[Observable]) -> ForwardModel:
        return self.model.observing(observables)

    def blurred(self, width: float) -> ForwardModel:
        return self.model.blurred(width).observing(self.fitted)


@dataclass(frozen=True, eq=False)
class _Changed(Wrapper):
    constants: Constants

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        return self.model.observe(latents, observables, {**(self.constants or {}), **(constants or {})})


@runtime_checkable
class Traceable(Protocol):
    """A JAX pytree, so that compiled code takes it as an argument and serves other data of the same shape."""

    def forward(self, latent: Array) -> Array:
        """Return the fitted rows for one latent vector, traceably, and in its precision where that is safe."""


@runtime_checkable
class ConditionallyLinear(Protocol):
    """Once the rest of the latent vector is held, the latents from `held` to `inner` act almost linearly."""

    @property
    def held(self) -> int:
        """Where the almost linear latents begin."""

    @property
    def inner(self) -> int:
        """Where they end."""

    @property
    def layers(self) -> tuple[slice, ...]:
        """Runs of latents of like stiffness, which cover the latent vector."""

    @property
    def input_weights(self) -> slice:
        """The latents that set how steep the fields are."""

    def given(self, outer: Array) -> Any:
        """Return the model of the inner latents, given all others.

        It has `forward(inner)`, `slopes(inner)`, the predictions `linearised(slopes, inner)` under those slopes, and
        `affine(slopes)`, their offset and matrix. Such a model is `Traceable`.
        """

    def widened(self, steepness: float) -> Any:
        """Return a model with Gaussian fields of the same prior covariance, the input weights times `steepness`."""
