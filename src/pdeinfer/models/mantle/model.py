"""The mantle as a Stokes model: its parameters, its readings on lattices, and what a result keeps of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse

from pdeinfer.models.mantle.earth.names import PLATE_MOTION
from pdeinfer.models.mantle.earth.tables import motion_points
from pdeinfer.models.mantle.layout import ReadingLayout
from pdeinfer.models.mantle.symbols import Symbols
from pdeinfer.models.stokes.model import StokesModel
from pdeinfer.posterior.model import Constants, Cost, Linearization, Observables, Traits, by_observable, observables_of
from pdeinfer.posterior.refinement import Accuracy, Direction
from pdeinfer.posterior.solve_cache import digest
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.expression import Field

if TYPE_CHECKING:
    from pdeinfer.models.mantle.flow import MantleFlow, SolvedMantle
    from pdeinfer.stokes import Flow, Mesh

MODE_TOLERANCE = {2: 0.01, 3: 0.05}  # above the misfit's kinks where rock begins to yield, and the solver's error
FEW_UNKNOWNS = 10
ADJOINTS = 4  # that choose the cells to be halved
WIDEST_START = {2: 8.0, 3: 450.0}  # km: on coarser cells than these, plates no longer move as they should


class MantleModel(StokesModel):
    """The mantle as a `ForwardModel`, with the arguments of `MantleFlow`. Under MPI every call is collective.

    Of several sections, `earth`, `layout` and `flow` are the first one's.
    """

    accuracy = Accuracy("mesh", shift=0.3, field=None, safety=1.0)

    def __init__(
        self, statement: Statement, refine: int = 0, tolerance: float | None = None, constants: Constants = None
    ) -> None:
        super().__init__(statement, refine, tolerance, constants)
        self.symbols = Symbols(statement, self.prior)
        self.earths = self.symbols.statement.earths
        self.layouts = [*map(ReadingLayout, self.earths)]
        self.earth, self.layout = self.earths[0], self.layouts[0]
        self._named = {name + own.earth.suffix: (own, name) for own in self.layouts for name in own.slices}
        self._stored: dict[bytes, np.ndarray] = {}  # the latents whose solves a result must keep
        self._snapshot: dict[str, np.ndarray] = {}
        self._facts: dict[str, Any] = {}
        self._guide: MantleModel | None = None  # whose mesh is halved where its adjoints say, in place of everywhere

    @cached_property
    def flows(self) -> list["MantleFlow"]:
        from pdeinfer.models.mantle.flow import MantleFlow

        meshes = self._guide._partly_halved() if self._guide else [(None, 1.0)] * len(self.layouts)
        return [
            MantleFlow(own, self.refine, self.tolerance, *mesh) for own, mesh in zip(self.layouts, meshes, strict=True)
        ]

    def _partly_halved(self) -> list[tuple["Mesh", float]]:
        """The adjoints are those of random sums of the fitted rows at the mode, in which each table weighs the same."""
        from pdeinfer.models.mantle.indicators import partly_halved
        from pdeinfer.models.stokes.flow import refusing

        latent, readout = np.zeros(self.size) if self.centre is None else self.centre, self.readout(None)
        by_picks = readout.partials(latent, self._picked("readings", latent, readout))[1]
        tables = by_observable(self.linearize(latent).jvp(np.eye(self.size)), observables_of(self.statement.tables))
        scales = np.concatenate([np.full(each.shape[1], np.linalg.norm(each) or np.inf) for each in tables])
        goals = (
            np.random.default_rng(0).standard_normal((ADJOINTS, len(scales))) / scales @ by_picks.T @ readout.picking.T
        )
        goals = np.split(goals, np.cumsum([each.size for each in self.layouts])[:-1], axis=1)
        with refusing("mantle.mesh"):
            return [*map(partly_halved, self.solved(latent).parts, goals)]

    def _read(self, what: str, latent: np.ndarray) -> np.ndarray:
        """From a mesh that is halved in part, readings are extrapolated to one that is halved everywhere."""
        if (guide := self._guide) is None:
            return super()._read(what, latent)

        def extrapolated() -> np.ndarray:
            shares = np.repeat([each.share for each in self.flows], [each.size for each in self.layouts])
            own = guide._read(what, latent)
            return own + (self._computed(what, latent) - own) / shares

        return self._kept(what, latent, extrapolated)

    @property
    def flow(self) -> "MantleFlow":
        return self.flows[0]

    def _solve(self, latent: np.ndarray, guesses: Sequence["Flow"]) -> "SolvedMantle":
        from pdeinfer.models.stokes.flow import SolvedTogether
        from pdeinfer.stokes import SolveError

        values, counts = self.symbols.parameters(latent[None])[0], [len(each.parameters) for each in self.earths]
        if not (values > 0).all():
            raise SolveError.of_viscosity()
        parts = [
            flow.solve(dict(zip(flow.earth.parameters, own, strict=True)), guess)
            for flow, own, guess in zip_longest(self.flows, np.split(values, np.cumsum(counts)[:-1]), guesses)
        ]
        return SolvedTogether(parts, counts) if parts[1:] else parts[0]

    def _chain(self, latent: np.ndarray) -> np.ndarray:
        return self.symbols.log_jacobian(latent)

    def _pick(self, leaf: Field, points: np.ndarray) -> sparse.csr_array:
        if leaf.name == PLATE_MOTION:
            gaps = [np.abs(points[:, None] - known).sum(axis=2).min(axis=1) for known in motion_points(self.earths)]
            name, owners = leaf.name, np.argmin(gaps, axis=0)
        else:
            layout, name = self._named[leaf.name]
            owners = np.full(len(points), self.layouts.index(layout))
        blocks = [
            sparse.diags_array(1.0 * own) @ each.picking(name, points)
            if own.any()
            else sparse.csr_array((len(own), each.size))
            for own, each in zip(owners == np.arange(len(self.layouts))[:, None], self.layouts, strict=True)
        ]
        return sparse.hstack(blocks, format="csr")

    @property
    def _reading_count(self) -> int:
        return sum(each.size for each in self.layouts)

    @property
    def traits(self) -> Traits:
        tolerance = MODE_TOLERANCE[self.earth.geometry.dim]
        logarithmic = frozenset(symbol for symbol, (layout, name) in self._named.items() if layout.is_logarithmic(name))
        return Traits(
            "mantle",
            Cost.SECONDS,
            start=self.centre,
            near_fit_only=True,
            logarithmic=logarithmic,
            mode_tolerance=tolerance,
            emulated=True,
            dear_tangents=self.earth.geometry.dim == 3 and self.size > FEW_UNKNOWNS,  # in 2D they share factors
        )

    def _changes_flow(self, constants: Constants) -> bool:
        probe, changed = np.ones((1, self.size)), Symbols(self.statement, self.prior.with_constants(constants))
        return not np.array_equal(changed.parameters(probe), self.symbols.parameters(probe))

    def with_constants(self, constants: Constants) -> Self:
        if (changed := super().with_constants(constants)) is not self:
            changed.flows, changed._guide = self.flows, self._guide and self._guide.with_constants(constants)
        return changed

    def linearize(self, latent: np.ndarray, observables: Observables = None) -> Linearization:
        latent = np.asarray(latent, float)
        if observables is not None:
            self._stored[latent.tobytes()] = latent
        return super().linearize(latent, observables)

    def coarser(self) -> Self | None:
        from pdeinfer.models.mantle.meshing import require_memory

        for earth in self.earths:  # before time is spent on coarser meshes
            require_memory(earth, 2.0**-self.refine)
        stated, finest = self.earth.keys.mesh.continuation, max(each.finest for each in self.earths)
        usual = np.log2(WIDEST_START[self.earth.geometry.dim] / finest)
        return None if self.refine - 1 < -(usual if stated is None else stated) else super().coarser()

    @property
    def directions(self) -> Mapping[str, Direction]:
        stated = "Lower finest, plates and coarsest" if self.earth.keys.mesh.check else "Set check = true"
        return {"space": Direction(f"{stated} under [mantle.mesh].", fixed=True)}

    @property
    def affordable(self) -> bool:
        return self.refine <= 0

    def finer(self, direction: str, observables: Observables = None) -> Self | None:
        check = self.earth.keys.mesh.check
        finer = super().finer(direction) if direction == "solver" or check else None
        if finer and direction == "space" and check == "adjoint" and self.statement.tables:
            finer._guide = self
        return finer

    def centre_on(self, latent: np.ndarray | None) -> None:
        """The flow there is kept for plots."""
        from pdeinfer.models.mantle import snapshot

        self.centre = latent
        if latent is not None:
            for solved in self.solved(latent).parts:
                name, facts = solved.solver.earth.experiment, snapshot.facts(solved)
                self._snapshot |= snapshot.arrays(solved)
                self._facts |= {name: facts} if name else facts

    def with_solves(self, state: Mapping[str, np.ndarray]) -> "MantleModel":
        """Return this model, with the solves that `state` holds in its cache."""
        latents = state.get("solved_at", state["latents"])
        for kind in ("readings", "tangents"):
            for latent, values in zip(latents, state[kind], strict=True):
                self.cache.add(digest(self._label(kind), latent), values)
        self.centre = state.get("mode")
        for times, values in enumerate(state.get("mode_readings", ())):
            self.cache.add(digest(self._label("readings", halvings=times), state["mode"]), values)
        return self

    def describe(self) -> dict[str, Any]:
        sizes, geometry = self.earth.sizes, self.earth.geometry
        return {
            "geometry": "section" if geometry.dim == 2 else "box" if geometry.is_box else "globe",
            "weak_zones": f"{sizes.width:g} km wide, with a core of {sizes.core:g} km",
            **self._facts,
        }

    def state(self) -> dict[str, np.ndarray]:
        if not self._stored:
            return self._snapshot
        latents = np.array(list(self._stored.values()))
        solves = {what: np.array([self._read(what, each) for each in latents]) for what in ("readings", "tangents")}
        return self._snapshot | solves | {"solved_at": latents} | self._mode_state()

    def _mode_state(self) -> dict[str, np.ndarray]:
        """The solves at the mode on this mesh and the next, from which any answer's error is estimated."""
        if self.centre is None:
            return {}
        labels = (self._label("readings", halvings=times) for times in (0, 1))
        found = [self.cache.entries.get(digest(label, self.centre)) for label in labels]
        return {} if any(each is None for each in found) else {"mode": self.centre, "mode_readings": np.array(found)}
