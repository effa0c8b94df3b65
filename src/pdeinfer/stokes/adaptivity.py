"""Where to refine, and solving on a sequence of adapted meshes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pdeinfer.stokes.discretisation.rheology import Law
from pdeinfer.stokes.mesh.fields import Field
from pdeinfer.stokes.mesh.mesh import Mesh
from pdeinfer.stokes.problem import Stokes
from pdeinfer.stokes.solution import Solution
from pdeinfer.stokes.solvers.linear import Options

CONTINUATION_RTOL = 1e-4  # the meshes before the last only supply a guess and an indicator


def near(
    distance: Callable[[np.ndarray], ArrayLike], size: float, width: float = 0.0, growth: float = 1.0
) -> Callable[[np.ndarray], np.ndarray]:
    """A cell size for `Mesh.refine_to`: `size` within `width` of a weak zone, and growing with the distance beyond.

    With a `growth` of at most one, no zone can hide between the points at which a coarse cell is sampled.
    """
    return lambda x: size + growth * np.maximum(np.abs(distance(x)) - width, 0)


def viscosity_indicator(solution: Solution) -> np.ndarray:
    """The change of log viscosity across each cell: its gradient times the cell's size."""
    return np.ptp(np.log(solution.viscosity), axis=1)


def strain_rate_indicator(solution: Solution) -> np.ndarray:
    """The change of velocity across each cell: its greatest strain rate times its size."""
    return solution.flow.strain_rate_invariant.max(axis=1) * solution.mesh.sizes


def adapt(mesh: Mesh, indicator: np.ndarray, refine: float = 0.2, coarsen: float = 0.0) -> Mesh:
    """Refine the fraction `refine` of all cells with the largest indicator, and coarsen those with the smallest."""
    if not (refine >= 0 and coarsen >= 0 and refine + coarsen <= 1):
        raise ValueError(f"refine and coarsen must be fractions that sum to at most 1, not {refine} and {coarsen}")
    everywhere = np.concatenate(mesh.comm.allgather(np.ravel(indicator)))
    if len(everywhere) != mesh.cell_count or not np.isfinite(everywhere).all():
        raise ValueError(f"the indicator needs one finite value for each of the {mesh.cell_count} cells")
    rank = np.argsort(np.argsort(everywhere, kind="stable"))[mesh.leaves] + 0.5
    return mesh.adapt(rank > (1 - refine) * mesh.cell_count, rank < coarsen * mesh.cell_count)


def solve_adaptively(
    problem: Stokes,
    viscosity: Field | Law,
    force: Field | None = None,
    *,
    rounds: int,
    indicator: Callable[[Solution], np.ndarray] = strain_rate_indicator,
    refine: float = 0.2,
    coarsen: float = 0.0,
    options: Options | None = None,
) -> tuple[Stokes, Solution]:
    """Grid continuation: adapt the mesh `rounds` times, starting each solve from the one before.

    With `refine=1` the meshes are uniform. Returns the last problem and its solution, or the first that failed.
    """
    options, solution = options or Options(), None
    for _ in range(rounds):
        loose = replace(options, rtol=max(options.rtol, CONTINUATION_RTOL))
        solution = problem.solve(viscosity, force, guess=solution, options=loose)
        if not solution.converged:
            return problem, solution
        problem = Stokes(adapt(problem.mesh, indicator(solution), refine, coarsen), problem.boundary, problem.degree)
    return problem, problem.solve(viscosity, force, guess=solution, options=options)
