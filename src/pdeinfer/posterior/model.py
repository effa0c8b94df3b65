"""What a model must offer, and the further abilities that it may declare.

A model's latent vector has a standard normal prior. The scalar unknowns come first, in the order of the statement;
the model's own coefficients follow. Noise parameters are not the model's business. A failed solve gives NaN.
Chains share a model between threads only if it is `Traceable` or has a true attribute `thread_safe`.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.journal import Journal
from pdeinfer.problem.statement import Side, Table
from pdeinfer.symbolic.expression import Expression

type Array = Any  # NumPy's, JAX's, or a tracer
type Product = Callable[[np.ndarray], np.ndarray]  # a linear map that takes and gives one vector a row


class Request(NamedTuple):
    """An expression to evaluate at `points`, shaped (count, axes)."""

    expression: Expression
    points: np.ndarray
    side: Side | None = None


@dataclass(frozen=True)
class Linearization:
    """Predictions at one latent vector, and products with their Jacobian J. Both products take one vector a row."""

    value: np.ndarray
    jvp: Callable[[np.ndarray], np.ndarray]  # (count, latent) -> (count, rows)
    vjp: Callable[[np.ndarray], np.ndarray]  # (count, rows) -> (count, latent)
    jacobian: Callable[[], np.ndarray] | None = None  # all of J, (rows, latent), where that beats products
    # hessian(weights, metric) is the product v -> J' metric(J v) + sum_i weights[i] (Hessian of row i) v.
    hessian: Callable[[np.ndarray, Product], Product] | None = None

    @staticmethod
    def dense(value: np.ndarray, jacobian: Callable[[], np.ndarray]) -> "Linearization":
        return Linearization(value, lambda v: v @ jacobian().T, lambda w: w @ jacobian(), jacobian)


class Model(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def size(self) -> int:
        """The length of the latent vector."""

    def predict(self, latents: np.ndarray) -> np.ndarray:
        """(count, latent) -> (count, rows): the rows of all fitted tables, one table after another."""

    def evaluate(
        self, latents: np.ndarray, requests: Sequence[Request], constants: Mapping[str, float] | None = None
    ) -> list[np.ndarray]:
        """One array (count, points) for each request, with `constants` in place of the stated ones."""

    def describe(self) -> dict[str, Any]:
        """What the model chose (sizes, default priors), as JSON values for the user to read."""

    def state(self) -> dict[str, np.ndarray]:
        """The arrays from which the model's `restore` rebuilds this same map from latents to fields."""


@runtime_checkable
class Differentiable(Protocol):
    def linearize(self, latent: np.ndarray) -> Linearization: ...


@runtime_checkable
class Traceable(Protocol):
    """A JAX pytree, so that compiled code takes it as an argument and serves other data of the same shape."""

    def forward(self, latent: Array) -> Array:
        """One row of `predict`, traceable, and computed in the precision of `latent` where that is safe."""


@runtime_checkable
class Layered(Protocol):
    """Once the rest of the latent vector is held, the latents from `held` to `inner` act almost linearly."""

    @property
    def held(self) -> int: ...

    @property
    def inner(self) -> int: ...

    @property
    def layers(self) -> tuple[slice, ...]:
        """Runs of latents of like stiffness, which cover the latent vector."""

    def given(self, outer: Array) -> Any:
        """The model of the inner latents, given all others.

        That of a `Traceable` model has `forward(inner)`, `slopes(inner)`, and `affine(slopes)`, the offset and matrix
        of the predictions under those slopes. Else `held` is 0, and it is `Differentiable` and has `affine()`, which
        holds near the data's fit and takes no solve.
        """


@runtime_checkable
class Widenable(Layered, Protocol):
    def widened(self) -> Any:
        """A `Differentiable` model with Gaussian fields of the same prior covariance. It has `affine(slopes)` too."""


@runtime_checkable
class Divisible(Protocol):
    def on(self, tables: Sequence[Table]) -> Model:
        """The same map from latents to fields, with other rows, at a cost in proportion to their number."""


@runtime_checkable
class Prefitted(Protocol):
    def starts(self) -> np.ndarray:
        """Latent vectors (count, latent) that fit the data, found while the model chose its resolution."""


@runtime_checkable
class Coarsenable(Protocol):
    @property
    def rough(self) -> Model:
        """A cheaper model of the same latents, good enough to look for modes and to plot the prior; or itself."""


def roughly(model: Model) -> Model:
    return model.rough if isinstance(model, Coarsenable) else model


@runtime_checkable
class Anchored(Protocol):
    @property
    def near_fit_only(self) -> bool:
        """Whether it is too slow or too rough at draws of the prior, for a search for modes or for a plot."""


def serves_near_fit_only(model: Model) -> bool:
    return isinstance(model, Anchored) and model.near_fit_only


@runtime_checkable
class Interpolating(Protocol):
    @property
    def interpolated(self) -> Model:
        """For an engine's many calls: with a checked polynomial in place of solves near the mode, if it has one."""


@runtime_checkable
class Costly(Protocol):
    """Solves take so long that sampling needs an emulator. Under MPI, every call is collective."""

    journal: Journal
    start: np.ndarray | None  # of the search for the mode
    mode_tolerance: float  # the least gain in log density that can be told from the solver's error

    @property
    def size(self) -> int: ...

    @property
    def lessons(self) -> Sized: ...

    def coarser(self) -> Model | None:
        """The same model on the mesh that this one's search starts from."""

    def finer(self) -> Model | None:
        """With every cell halved; None if the user has declined that."""

    def precise(self, tolerance: float) -> Model:
        """With its solves taken to this relative residual."""

    def learn(self, latent: np.ndarray) -> None:
        """Keep the solution and its slopes here as a lesson, unless the solve fails."""

    def emulator(self, whiten: Product) -> Model:
        """From all lessons so far. `whiten` weighs the fitted rows against their noise."""

    def portray(self, latent: np.ndarray) -> None:
        """Keep the solution here for plots."""


@runtime_checkable
class SelfChecking(Protocol):
    def checks(self, latents: np.ndarray) -> list[Check]:
        """Whether the discretisation is fine enough for the posterior that `latents` (count, latent) represent."""
