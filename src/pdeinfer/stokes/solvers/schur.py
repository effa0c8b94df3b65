"""Approximate inverses of the Schur complement B A^-1 B'."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from pdeinfer.mesh import cube
from pdeinfer.stokes.discretisation.boundary import Constraints, NoSlip, Traction, Velocity, sides_with
from pdeinfer.stokes.discretisation.cells import pack
from pdeinfer.stokes.discretisation.operators import Operator
from pdeinfer.stokes.solvers.coarse import CoarseSolver
from pdeinfer.stokes.solvers.multigrid import Cycle, Level, Smoother, assembled_cycle

WALL_CELLS = 8  # along no-slip walls, cells narrower than 1/8 of the domain get a heavier weight
# BFBT overestimates the inverse, by up to 17 around plates. GMRES is slow where it far outweighs the viscous cycle.
BFBT_WEIGHT = 0.35


def inverse_mass(operator: Operator) -> np.ndarray:
    """The inverses of the cells' pressure mass matrices, weighted by 1 / viscosity, in the operator's units."""
    fluidity = operator.stiffness / operator.area**2 / operator.tangent.viscosity
    floor = 1e-12 * fluidity.max(axis=1, keepdims=True)  # keeps the matrices regular
    inverses = np.linalg.inv(operator.space.pressure_mass(fluidity + floor))
    return (inverses + inverses.swapaxes(1, 2)) / 2  # so that factors find their matrix symmetric


class WeightedMass:
    """The inverse of the pressure mass matrix weighted by 1 / viscosity."""

    def __init__(self, operator: Operator, dtype: str) -> None:
        blocks = inverse_mass(operator).astype(dtype)
        self.inverse = sp.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))

    def cycle(self, b: np.ndarray, x: np.ndarray) -> None:
        x[:] = self.inverse @ b


class PressurePoisson:
    """B W B', where W inverts a lumped velocity mass matrix with a weight given at the quadrature points."""

    def __init__(self, operator: Operator, weight: np.ndarray, dtype: str) -> None:
        self.operator, self.space, self.dtype = operator, operator.space, dtype
        space, nodes = self.space, self.space.nodes
        self.batches = space.hierarchy.batches(nodes, dtype)
        # Each node takes the weight and the Jacobian of the Gauss point next to it.
        volume = space.quadrature.volume / space.mesh.domain.length**space.dim
        self.volumes = volume * cube.tensor_rule(cube.lobatto(space.degree + 1), space.dim)[1]
        mass, weighted = nodes.sum_cells(self.volumes), nodes.sum_cells(self.volumes * weight)
        plain = mass.copy()
        nodes.collect(mass)
        for sums in (weighted, plain):
            nodes.collect_diagonal(sums)
        self.conductivity, self.lumped = np.zeros((2, nodes.size))
        self.conductivity[: nodes.owned] = plain[: nodes.owned] / weighted[: nodes.owned]
        self.lumped[: nodes.owned] = self.conductivity[: nodes.owned] / mass[: nodes.owned]
        self.inverse_mass = np.repeat(self.lumped.astype(dtype), space.dim)
        self.velocity = np.zeros(space.constraints.size, dtype=dtype)

    def gradient(self, pressure: np.ndarray) -> np.ndarray:
        """W B' pressure, expanded."""
        self.velocity.fill(0)
        self.operator.add(self.batches, pressure=pressure, force=self.velocity)
        self.weigh(self.velocity)
        return self.velocity

    def weigh(self, force: np.ndarray) -> None:
        """Turn a force on the local nodes into the expanded velocity W force."""
        self.space.constraints.collect(force)
        force *= self.inverse_mass
        self.space.nodes.expand(force)

    def divergence(self, velocity: np.ndarray, mass: np.ndarray) -> None:
        """mass = B velocity."""
        mass.fill(0)
        self.operator.add(self.batches, velocity=velocity, mass=mass)

    def apply(self, pressure: np.ndarray, mass: np.ndarray) -> None:
        """mass = B W B' pressure."""
        self.divergence(self.gradient(pressure), mass)

    def multigrid(self) -> Cycle:
        """Smooths with this very operator, then drops to a continuous Q_1 Laplacian with the same coefficient."""
        space = self.space
        transfers = [transfer for transfer in space.hierarchy.transfers if transfer.coarse.degree == 1]
        constraints = [Constraints(t.coarse, 1, sides_with(space.conditions, Traction)) for t in transfers]
        coefficients = self._in_cells(self.conductivity) * self.volumes * space.mesh.domain.length**2
        batches = space.hierarchy.batches(constraints[0].nodes, "float64")
        matrix = batches.assemble(pack(coefficients, "float64"), scalar=True)
        constant = np.ones((1, constraints[-1].size))
        null = constant[: int(space.enclosed)]
        coarsest = partial(CoarseSolver, constraints=constraints[-1], null=null, smooth=constant)
        coarser = assembled_cycle(matrix, transfers[1:], constraints, coarsest, self.dtype, steps=[(2, 2)])
        smoother = Smoother(self.apply, self._diagonal().astype(self.dtype), space.pressure_size, space.comm)
        down, up = (partial(spread.add, width=1) for spread in space.hierarchy.pressure_transfer)
        return Level(smoother, (space.degree - 1,) * 2, down, up, constraints[0], coarser)

    def _diagonal(self) -> np.ndarray:
        """Exact on boxes without hanging nodes, and close elsewhere."""
        space, rule = self.space, self.space.quadrature
        lumped = self.lumped.copy()
        lumped[space.constraints.dirichlet] = 0
        gradients = cube.shape_gradients(space.degree, rule.xi)
        entries = np.einsum("q,qm,qna->anm", rule.reference_weights, space.modes, gradients) ** 2
        metric = np.einsum("cqai,cqai,cq->ca", rule.inverse, rule.inverse, (rule.volume / self.operator.area) ** 2)
        return np.einsum(
            "ca,acm->cm", metric / rule.volume.shape[1], self._in_cells(lumped, mean=False) @ entries
        ).ravel()

    def _in_cells(self, owned: np.ndarray, mean: bool = True) -> np.ndarray:
        """Values at each cell's nodes. A hanging node gets the sum or mean of its masters', by squared weights."""
        nodes, values = self.space.nodes, owned.copy()
        nodes.halo.fill(values)
        squares = nodes.squared_hanging[nodes.free :]
        values[nodes.free :] = squares @ values / (squares.sum(axis=1) if mean else 1)
        return values[nodes.cells]


class WeightedBFBT:
    """(B C B')^-1 (B C A D B') (B D B')^-1, where C and D invert mass matrices weighted by the root of the viscosity.

    After Rudi, Stadler and Ghattas (2017), including their heavier weight in D along no-slip walls, without which the
    iterations grow under refinement. The weight here leans toward its mean over each cell, wholly so at degree 2: where
    the mesh barely resolves the viscosity, that needs a quarter of the iterations of the pointwise weight.
    """

    def __init__(self, operator: Operator, dtype: str) -> None:
        self.operator, space, mesh = operator, operator.space, operator.space.mesh
        viscosity = operator.tangent.viscosity * mesh.domain.length ** (space.dim - 2) / operator.stiffness
        root = np.sqrt(viscosity)
        weight = root + ((root @ space.quadrature.reference_weights)[:, None] - root) / (space.degree - 1)
        self.left = self.right = PressurePoisson(operator, weight, dtype)
        if walls := sides_with(space.conditions, NoSlip, Velocity):
            at_wall = np.any([mesh.touches(side) for side in walls], axis=0)
            boost = np.maximum(1, at_wall * mesh.domain.length / mesh.sizes / WALL_CELLS)
            self.right = PressurePoisson(operator, weight * boost[:, None], dtype)
        self.first = self.right.multigrid()
        self.second = self.left.multigrid() if walls else self.first
        self.pressure, self.mass = np.zeros((2, space.pressure_size), dtype=dtype)
        self.force = np.zeros(space.constraints.size, dtype=dtype)

    def cycle(self, b: np.ndarray, x: np.ndarray) -> None:
        self.first.cycle(b, self.pressure)
        self.force.fill(0)
        self.operator.add(self.left.batches, velocity=self.right.gradient(self.pressure), force=self.force)
        self.left.weigh(self.force)
        self.left.divergence(self.force, self.mass)
        self.second.cycle(self.mass, x)
        x *= BFBT_WEIGHT
