"""The Stokes flow that a problem file states, as a model. Its readings are the whole flow, so any point is exact."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from pdeinfer import ranks
from pdeinfer.errors import InputError
from pdeinfer.linalg.parallel import allreduce
from pdeinfer.mesh.round import along_each_axis
from pdeinfer.models.elements.form.structure import jumps_along
from pdeinfer.models.stokes.flow import SolvedFlow, refusing
from pdeinfer.models.stokes.lattice import Lattice
from pdeinfer.models.stokes.model import StokesModel
from pdeinfer.models.stokes.physics import StatedFlow, adapted, domain_of
from pdeinfer.models.stokes.readout import Pick, Readout
from pdeinfer.models.stokes.system import System, system_of
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.model import Constants, Cost, Traits
from pdeinfer.posterior.refinement import Accuracy, Direction
from pdeinfer.posterior.solve_cache import SolveCache
from pdeinfer.problem.settings.elements import ElementsSettings
from pdeinfer.problem.statement import Statement
from pdeinfer.stokes import Flow, Mesh
from pdeinfer.stokes.mesh import memory
from pdeinfer.symbolic.calculus import nodes
from pdeinfer.symbolic.expression import Field, Parameter

FIRST_CELLS, ADAPTATIONS = {2: 256, 3: 512}, {2: 3, 3: 1}  # where no cells are stated
RING_LAYERS = 8  # of the first cells across an annulus, at least
MOST_UNKNOWNS = 1e6  # on each rank, of a mesh that refinement may reach
FEWEST_CELLS = 1500  # of a mesh whose mode is worth seeking on a coarser one first
STORED_PICKS = 5000  # a question that reads more is answered from the flows in memory, or by new solves
KEPT_SHARE = 0.3  # of the free memory, for whole flows
STORED_NUMBERS = 2e6  # in a result
MOST_EMULATED = 50  # latents; with more, an emulator holds too few training points


@dataclass
class _Family:
    """What the models of one flow on different meshes share, by their `refine`."""

    comm: ranks.Comm
    meshes: dict[int, Mesh] = field(default_factory=dict)
    lattices: dict[int, Lattice] = field(default_factory=dict)
    flows: dict[tuple[str, int, bytes], np.ndarray] = field(default_factory=dict)  # the latest readings and tangents


class StatedModel(StokesModel):
    """The equations on the multigrid solver. Once a run has drawn its sample, each rank answers questions alone."""

    def __init__(
        self,
        statement: Statement,
        settings: ElementsSettings,
        refine: int = 0,
        tolerance: float | None = None,
        constants: Constants = None,
        system: System | None = None,
    ) -> None:
        super().__init__(statement, refine, tolerance, constants)
        self.settings, self.system = settings, system or system_of(statement)
        self.family = _Family(ranks.world())
        self._flow: StatedFlow | None = None
        # Where a coefficient jumps inside cells, halving them only halves the error.
        jumps = any(jumps_along(each, statement) for each in self.system.expressions)
        self.accuracy = Accuracy(
            "mesh" if settings.refine else "solver", shift=0.3, field=None, safety=2.0 if jumps else 1.4
        )

    def _like(self, refine: int, tolerance: float | None, constants: Constants = None) -> Self:
        other = type(self)(self.statement, self.settings, refine, tolerance, constants, self.system)
        other.family = self.family if (tolerance, constants) == (self.tolerance, None) else _Family(self.family.comm)
        return other

    @property
    def mesh(self) -> Mesh:
        if self.refine not in self.family.meshes:
            self.family.meshes[self.refine] = self._new_mesh()
        return self.family.meshes[self.refine]

    @property
    def lattice(self) -> Lattice:
        if self.refine not in self.family.lattices:
            self.family.lattices[self.refine] = Lattice(self.mesh.forest)
        return self.family.lattices[self.refine]

    def _new_mesh(self) -> Mesh:
        """The stated cells; or a few nearly square ones, which are split where the coefficients vary."""
        statement, stated = self.statement, self.settings.cells
        domain, shape = domain_of(statement), statement.domain.shape
        size = (domain.patches * domain.lengths.prod() / FIRST_CELLS[domain.dim]) ** (1 / domain.dim)
        size = min(size, domain.length / RING_LAYERS) if shape and domain.dim == 2 else size
        cells = 4 * np.maximum(np.rint(domain.lengths / size / 4), 1)
        if stated is not None:
            cells = np.ones(domain.dim) * (along_each_axis(shape, stated) if shape else stated)
        cells = np.ceil(cells / 2 ** max(-self.refine, 0))
        prior = self.prior.with_constants(statement.constants)  # so that a what-if keeps the mesh
        with refusing("model.cells"):
            mesh = Mesh(domain_of(statement, cells.astype(int).tolist()), comm=self.family.comm)
            for _ in range(ADAPTATIONS[mesh.dim] if stated is None else 0):
                mesh = adapted(mesh, statement, prior, self.system)
            for _ in range(self.refine):
                mesh = mesh.adapt(refine=True)
        return mesh

    @property
    def flow(self) -> StatedFlow:
        if self._flow is None or self._flow.stokes.mesh is not self.mesh:
            self._flow = StatedFlow(self.statement, self.prior, self.system, self.mesh, self.lattice, self.tolerance)
        return self._flow

    def solved(self, latent: np.ndarray) -> SolvedFlow:
        if self._last and self._last[1].solution.mesh is not self.mesh:
            self._last = None
        return super().solved(latent)

    @property
    def traits(self) -> Traits:
        few = self.size <= MOST_EMULATED
        return Traits("stokes", Cost.SECONDS, start=self.centre, near_fit_only=True, mode_tolerance=0.003, emulated=few)

    def _solve(self, latent: np.ndarray, guesses: Sequence[Flow]) -> SolvedFlow:
        return self.flow.solve(latent, next((each for each in guesses if each.mesh.comm is self.family.comm), None))

    def _chain(self, latent: np.ndarray) -> sparse.dia_array:
        return sparse.eye_array(self.size)

    @property
    def _reading_count(self) -> int:
        return self.lattice.size

    def _pick(self, leaf: Field, points: np.ndarray) -> sparse.csr_array:
        system = self.system
        if system.spare_orders(leaf) < 0:
            raise InputError(
                f'the stokes model gives no such derivative of {leaf.name}; use model = "elements" for this question'
            )
        return self.lattice.picking(
            points,
            component=system.velocity.index(leaf.name) if leaf.name in system.velocity else None,
            along=tuple(map(self.statement.domain.names.index, leaf.axes)),
        )

    def _is_kept(self, what: str, latent: np.ndarray) -> bool:
        """A checkpoint or a result holds no flows, but what the fitted rows read of them."""
        stored = (self.cache.has(self._label(what, pick.key), latent) for pick in self.readout(None).picks)
        return (what, self.refine, latent.tobytes()) in self.family.flows or all(stored)

    def _kept(self, what: str, latent: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
        flows, comm, key = self.family.flows, self.family.comm, (what, self.refine, latent.tobytes())
        if key in flows:
            return flows[key]
        flows[key] = found = compute()
        room = allreduce(comm, KEPT_SHARE * memory.free(comm), "MIN")
        while len(flows) > 2 and sum(each.nbytes for each in flows.values()) > room:
            del flows[next(iter(flows))]
        return found

    def _picked(self, what: str, latent: np.ndarray, readout: Readout) -> np.ndarray:
        def compute(pick: Pick) -> np.ndarray:
            return (self._read(what, latent) @ pick.matrix.T).ravel()

        def answer(pick: Pick) -> np.ndarray:
            if len(pick.points) > STORED_PICKS and all(pick.key != each.key for each in self.readout(None).picks):
                return compute(pick)
            return self.cache.once(partial(compute, pick), self._label(what, pick.key), latent)

        shape = (-1,) if what == "readings" else (self.size, -1)
        return np.concatenate([answer(pick).reshape(shape) for pick in readout.picks], axis=-1)

    def _changes_flow(self, constants: Constants) -> bool:
        named = set(map(Parameter, constants or ()))
        return self.prior.is_hierarchical or not named.isdisjoint(nodes(*self.system.expressions))

    @property
    def directions(self) -> Mapping[str, Direction]:
        if not self.settings.refine:
            return {"solver": Direction("Narrow the range of the viscosity.", fixed=True)}
        fixed = self.settings.cells is not None
        return {
            "space": Direction("Raise model.cells." if fixed else "State model.cells, or run on more ranks.", fixed)
        }

    @property
    def affordable(self) -> bool:
        if self.refine <= 0:
            return True
        cells = self.halved(-self.refine).mesh.cell_count << (dim := len(self.system.velocity)) * self.refine
        return (
            not any(each.fixed for each in self.directions.values())
            and memory.unknowns(cells, dim, 2) <= MOST_UNKNOWNS * ranks.world().size
        )

    def coarser(self) -> Self | None:
        domain = self.mesh.domain
        halvable = domain.affine or (domain.roots << domain.base_level)[1:].min() >= 8 / domain.patches
        return super().coarser() if self.mesh.cell_count >= FEWEST_CELLS and self.refine > -4 and halvable else None

    @contextmanager
    def keeping_solves(self, cache: SolveCache, spread: Callable[..., Any] | None) -> Iterator[None]:
        self.cache = cache
        yield
        if self.family.comm.size > 1:  # what follows depends on each rank's clock, and only the first one saves
            self.family.comm = ranks.SingleRank()
            self.family.meshes.clear()

    def checks(self, latents: np.ndarray) -> list[Check]:
        return self.prior.checks(latents)

    def describe(self) -> dict[str, Any]:
        return {"cells": len(self.lattice.forest), "flow_unknowns": self.lattice.size}

    def state(self) -> dict[str, np.ndarray]:
        """With the smallest answers that the cache holds."""
        entries = sorted(self.cache.entries.items(), key=lambda entry: entry[1].size)
        ends = np.cumsum([0, *(values.size for _, values in entries)])
        entries = entries[: np.count_nonzero(ends[1:] <= STORED_NUMBERS)]
        return {
            "halvings": np.array([self.refine]),
            "questions": np.frombuffer(bytes.fromhex("".join(key for key, _ in entries)), np.uint8),
            "answers": np.concatenate([np.zeros(0), *(values for _, values in entries)]),
            "answer_ends": ends[: len(entries) + 1],
            **({} if self.centre is None else {"mode": self.centre}),
        }

    def with_solves(self, state: Mapping[str, np.ndarray]) -> Self:
        """Return this model, with the answers that `state` holds in its cache."""
        ends = state["answer_ends"]
        for key, start, end in zip(state["questions"].reshape(-1, 32), ends, ends[1:], strict=False):
            self.cache.add(key.tobytes().hex(), state["answers"][start:end])
        self.family.comm = ranks.SingleRank()
        self.centre = state.get("mode")
        return self
