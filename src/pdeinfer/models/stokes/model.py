"""The model whose every prediction is a large Stokes solve, so that none is made twice."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse

from pdeinfer.memory import reusing_freed
from pdeinfer.models.stokes.readout import Readout
from pdeinfer.posterior.model import Constants, Linearization, Observables, key_of, observables_of
from pdeinfer.posterior.prior.prior import Prior
from pdeinfer.posterior.refinement import Refinable
from pdeinfer.posterior.solve_cache import SolveCache
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.expression import Field

if TYPE_CHECKING:
    from pdeinfer.models.stokes.flow import SolvedFlow
    from pdeinfer.stokes import Flow

_TIGHTEST = 1e-10  # relative residual


class StokesModel(Refinable):
    """Its cells are halved `refine` times, or below zero doubled. Under MPI every call is collective.

    A subclass says how the latents set the viscosity and the force, and what the readings of a flow are.
    """

    def __init__(
        self, statement: Statement, refine: int = 0, tolerance: float | None = None, constants: Constants = None
    ) -> None:
        self.statement, self.refine, self.tolerance = statement, refine, tolerance
        self.prior = Prior.of(statement).with_constants(constants)
        self.cache = SolveCache()
        self.neighbour: StokesModel | None = None  # on another mesh, whose flow starts the first solve
        self.centre: np.ndarray | None = None
        self._last: tuple[np.ndarray, SolvedFlow] | None = None
        self._changed: dict[tuple, SolveCache] = {}  # the solves under other constants
        self._readouts: dict[bool, tuple[tuple, Readout]] = {}  # that of the fitted rows, and the latest other

    def _solve(self, latent: np.ndarray, guesses: Sequence["Flow"]) -> "SolvedFlow":
        raise NotImplementedError

    def _chain(self, latent: np.ndarray) -> np.ndarray | sparse.dia_array:
        """The derivatives of the physics' parameters, (latent, parameters)."""
        raise NotImplementedError

    def _pick(self, leaf: Field, points: np.ndarray) -> sparse.csr_array:
        """The matrix (points, readings) that gives a field."""
        raise NotImplementedError

    @property
    def _reading_count(self) -> int:
        raise NotImplementedError

    def _changes_flow(self, constants: Constants) -> bool:
        raise NotImplementedError

    def _like(self, refine: int, tolerance: float | None, constants: Constants = None) -> Self:
        return type(self)(self.statement, refine, tolerance, constants)

    @property
    def size(self) -> int:
        return self.prior.size

    def solved(self, latent: np.ndarray) -> "SolvedFlow":
        """With the Stokes solution itself."""
        if self._last is None or not np.array_equal(self._last[0], latent):
            lent = self.neighbour and self.neighbour._last
            guesses = [each.solution.last_iterate for each in lent[1].parts] if lent else []
            self._last = self.neighbour = None  # their factors make room first
            del lent
            self._last = latent.copy(), self._solve(latent, guesses)
        return self._last[1]

    def solve_ahead(self, latents: np.ndarray, stop: Callable[[], bool] = bool, *, tangents: bool = False) -> None:
        """Each core takes whole solves, if the memory allows. That gains more than threads within one solve do."""
        from pdeinfer.linalg import threads
        from pdeinfer.stokes.mesh import memory

        kinds, lock = ("readings", "tangents")[: 1 + tangents], threading.Lock()
        missing = [latent for latent in latents.astype(float) if not self._is_kept(kinds[-1], latent)]

        def solve(model: Self, latent: np.ndarray) -> None:
            for what in kinds * (not stop()):
                values = model._computed(what, latent)
                with lock:
                    self._kept(what, latent, lambda: values)  # noqa: B023

        if missing and self._last is None:  # the others start from this one
            solve(self, missing.pop(0))
        if not missing or self._last is None:
            return
        solvers = [part.solver for part in self._last[1].parts]
        comm, unknowns = solvers[0].stokes.mesh.comm, sum(each.stokes.unknowns for each in solvers)
        needed = min(threads.COUNT, len(missing)) * unknowns * memory.FACTOR_BYTES_PER_UNKNOWN
        threaded = comm.size == 1 and needed < memory.free(comm)
        with ExitStack() as stack:
            for solver in solvers:
                stack.enter_context(solver.side_by_side())
            if threaded:
                stack.enter_context(reusing_freed())
            threads.for_each(lambda latent: solve(copy.copy(self), latent), missing, threaded=threaded)

    def _attempt(self, shape: Any, compute: Callable[["SolvedFlow"], np.ndarray], latent: np.ndarray) -> np.ndarray:
        """NaN if a solve fails."""
        from pdeinfer.stokes import SolveError

        try:
            return compute(self.solved(latent))
        except SolveError:
            return np.full(shape, np.nan)

    def _label(self, what: str, *keys: str, halvings: int = 0) -> str:
        """Of an answer in the cache, which all meshes share."""
        return " ".join([what, str(self.refine + halvings), *keys])

    def _is_kept(self, what: str, latent: np.ndarray) -> bool:
        return self.cache.has(self._label(what), latent)

    def _kept(self, what: str, latent: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return self.cache.once(compute, self._label(what), latent)

    def _read(self, what: str, latent: np.ndarray) -> np.ndarray:
        """The "readings", or their "tangents" (latent, readings)."""
        return self._kept(what, latent, partial(self._computed, what, latent))

    def _computed(self, what: str, latent: np.ndarray) -> np.ndarray:
        def compute(solved: "SolvedFlow") -> np.ndarray:
            return solved.readings if what == "readings" else solved.tangents(np.eye(self.size) @ self._chain(latent))

        shape = (self.size,) * (what == "tangents") + (self._reading_count,)
        return self._attempt(shape, compute, latent)

    def _picked(self, what: str, latent: np.ndarray, readout: Readout) -> np.ndarray:
        return self._read(what, latent) @ readout.picking

    def readout(self, observables: Observables, constants: Constants = None) -> Readout:
        """Return the map from the flow's readings to the observables."""
        key, is_fitted = key_of(observables, constants), observables is None
        kept = self._readouts.get(is_fitted)  # read once, as an emulator's chains ask from several threads
        if kept is None or kept[0] != key:
            asked = observables_of(self.statement.tables) if observables is None else observables
            prior = self.prior.with_constants(constants)
            kept = key, Readout(self.statement, prior, asked, self._pick, self.traits.logarithmic)
            self._readouts[is_fitted] = kept
        return kept[1]

    def observe(self, latents: np.ndarray, observables: Observables = None, constants: Constants = None) -> np.ndarray:
        readout, model = self.readout(observables, constants), self.with_constants(constants)
        picked = [model._picked("readings", z, readout) for z in latents.astype(float) if readout.size]
        return readout.rows(latents, np.reshape(picked, (len(latents), readout.size)))

    def with_constants(self, constants: Constants) -> Self:
        """Itself, unless these constants change the flow."""
        if not constants or not self._changes_flow(constants):
            return self
        changed = self._like(self.refine, self.tolerance, constants)
        changed.cache = self._changed.setdefault(key_of(None, constants), changed.cache)
        return changed

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        """A product with the Jacobian takes one tangent or adjoint solve. An emulator needs all tangents anyway."""
        latent, readout = np.asarray(latent, float), self.readout(observables)
        picked = self._picked("readings", latent, readout) if readout.size else np.zeros(0)
        by_latent, by_picks = readout.partials(latent, picked)
        value, chain = readout.rows(latent[None], picked[None])[0], self._chain(latent)
        if not readout.size:
            return Linearization.dense(value, lambda: by_latent.T)

        def once(what: str, vector: np.ndarray, size: int, compute: Callable[["SolvedFlow"], np.ndarray]) -> np.ndarray:
            attempt = partial(self._attempt, size, compute, latent)
            return self.cache.once(attempt, self._label(what, readout.key), latent, vector)

        def tangent(step: np.ndarray) -> np.ndarray:
            picks = once("tangent", step, readout.size, lambda at: at.tangents(step[None] @ chain)[0] @ readout.picking)
            return step @ by_latent + picks @ by_picks

        def adjoint(weights: np.ndarray) -> np.ndarray:
            on_picks = by_picks @ weights
            own = once("adjoint", on_picks, self.size, lambda at: chain @ at.gradient(readout.picking @ on_picks))
            return by_latent @ weights + own

        @cache
        def jacobian() -> np.ndarray:
            return (by_latent + self._picked("tangents", latent, readout) @ by_picks).T

        if not self.traits.emulated:
            return Linearization(value, lambda v: np.array([*map(tangent, v)]), lambda w: np.array([*map(adjoint, w)]))
        return Linearization(value, lambda v: v @ jacobian().T, lambda w: np.array([*map(adjoint, w)]), jacobian)

    def finer(self, direction: str, observables: Observables = None) -> Self | None:
        """In "space" every cell is halved. In "solver" the mesh stays, and solves are taken to rounding."""
        if direction == "solver":
            return self._like(self.refine, _TIGHTEST)
        finer = self.halved(1)
        finer.neighbour = self
        return finer

    def coarser(self) -> Self | None:
        self.neighbour = coarser = self.halved(-1)
        return coarser

    def halved(self, times: int) -> Self:
        other = self._like(self.refine + times, self.tolerance)
        other.cache = self.cache
        return other

    def centre_on(self, latent: np.ndarray | None) -> None:
        self.centre = latent

    def keeping_solves(self, cache: SolveCache, spread: Callable[..., Any] | None) -> AbstractContextManager[object]:
        self.cache = cache
        return nullcontext()
