"""One tangent on the globe with cells of 320 km, under each Schur complement and under an augmented Lagrangian.

The latter follows Shih, Stadler and Wechsung (arXiv:2107.00820) in its smoother, on the stars of vertices. It lacks
their transfers, and corrects from the solver's own trilinear level, which is factored here. It is no part of the
solver, since it loses.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from machine import ROOT, SHARED
from scipy.sparse.linalg import LinearOperator, cg

import pdeinfer
from pdeinfer.linalg.blocks import SymmetricMatrix
from pdeinfer.linalg.sparse import incidence
from pdeinfer.mantle import MantleModel
from pdeinfer.stokes.discretisation.boundary import Constraints
from pdeinfer.stokes.solvers.coarse import CoarseSolver, constrained
from pdeinfer.stokes.solvers.linear import LinearSolver
from pdeinfer.stokes.solvers.multigrid import _nodal_level
from pdeinfer.stokes.solvers.preconditioners import AugmentedLagrangian
from pdeinfer.stokes.solvers.schur import inverse_mass

SMOOTHING_STEPS, RTOL = 3, 1e-3


def stars(nodes):
    """Yield the unknowns of the nodes that lie inside the cells around each vertex, as arrays of one length."""
    members = incidence(nodes.conforming_cells, nodes.size)
    members.sum_duplicates()
    shared = members.T.astype(int) @ members.astype(int)
    corners = np.unique(nodes.cells[:, [0, 2, 6, 8, 18, 20, 24, 26]])
    inside = shared.tocsr()[corners[corners < nodes.free]]
    inside.data = inside.data == shared.diagonal()[inside.indices]
    inside.eliminate_zeros()
    lengths = np.diff(inside.indptr)
    for length in np.unique(lengths):
        own = inside.indices[inside.indptr[:-1][lengths == length, None] + np.arange(length)]
        yield (3 * own[..., None] + np.arange(3)).reshape(len(own), -1)


class StarSmoother:
    """Conjugate gradients, preconditioned by the sum of the stars' inverses."""

    dtype = "float64"

    def __init__(self, matrix, constraints):
        matrix, self.constraints = constrained(matrix, constraints, np.zeros((0, 1))), constraints
        self.matrix, rows = SymmetricMatrix(matrix, "float64"), matrix.tocsr()
        self.stars = [
            (dofs, np.array([np.linalg.inv(rows[own][:, own].toarray()) for own in dofs]))
            for dofs in stars(constraints.nodes)
        ]

    def apply(self, x):
        self.matrix.add(x, y := np.zeros_like(x))
        return y

    def sweep(self, b):
        return sum(np.bincount(dofs.ravel(), (own @ b[dofs, None]).ravel(), len(b)) for dofs, own in self.stars)

    def residual(self, b, x):
        x[self.constraints.owned :] = 0
        return b - self.apply(x)

    def smooth(self, b, x, steps, from_zero):
        self.constraints.project(x)
        matrix, inverse = (LinearOperator((len(b),) * 2, each, dtype=float) for each in (self.apply, self.sweep))
        step = cg(matrix, b if from_zero else self.residual(b, x), M=inverse, maxiter=steps, rtol=1e-12)[0]
        x[:] = step if from_zero else x + step


class ByStars(AugmentedLagrangian):
    """With one two-level cycle in place of the factors."""

    coupled = transpose = False

    def __init__(self, operator, gamma):
        self.operator, self.space, self.penalty = operator, operator.space, gamma * inverse_mass(operator)
        space, divergence = self.space, operator.cell_divergence()
        matrix = operator.assemble(space.batches, divergence.swapaxes(1, 2) @ self.penalty @ divergence)
        transfer = space.hierarchy.transfers[0]
        below = Constraints.of_velocity(transfer.coarse, space.conditions)
        coarse = CoarseSolver(transfer.galerkin(matrix), below, space.motions(below.nodes, free=True))
        smoother, self.factors = StarSmoother(matrix, space.constraints), self
        self.level = _nodal_level(smoother, (SMOOTHING_STEPS,) * 2, transfer, below, coarse)

    def cycle(self, b, x):
        self.level.cycle(b[:, 0], x[:, 0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", default=SHARED / "data" / "earth")
    parser.add_argument("--gammas", type=float, nargs="*", default=[3, 30])
    args = parser.parse_args()
    model = MantleModel(pdeinfer.load(ROOT / "examples/mantle-global/problem.toml", args.data_dir).statement, -2)
    solved = model.solved(np.zeros(model.size))
    solution, space = solved.solution, solved.solution.space
    change = next(solved.physics.changes(solution.flow, np.eye(1, len(model.earth.parameters))))[0]
    load = space.collect(space.load(None, -change[..., None, None] * solution.stress))
    for kind in ("mass", "bfbt", "darcy", *args.gammas):
        started, named = time.perf_counter(), isinstance(kind, str)
        options = replace(solution.options, schur=kind if named else "mass", max_iterations=300 if named else 80)
        solver = LinearSolver(solution._jacobian.operator, options)
        if not named:
            solver.preconditioner, solver._kinds = ByStars(solver.operator, kind), []
        ready, report = time.perf_counter() - started, solver.solve(load, RTOL)[1]
        print(f"{kind}: {report}; {ready:.1f} s to set up, {report.solve_seconds:.1f} s to solve", flush=True)


if __name__ == "__main__":
    main()
