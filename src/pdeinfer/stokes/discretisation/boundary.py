"""Boundary conditions, and the constraints and loads that they put on the nodes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from pdeinfer.linalg.sparse import kernel
from pdeinfer.mesh import cube
from pdeinfer.stokes.discretisation.nodes import Nodes
from pdeinfer.stokes.mesh.domains import Domain
from pdeinfer.stokes.mesh.fields import Field, sample
from pdeinfer.stokes.mesh.mesh import Mesh


@dataclass(frozen=True)
class NoSlip:
    """Zero velocity."""


@dataclass(frozen=True)
class Velocity:
    """A prescribed velocity vector."""

    value: Field


@dataclass(frozen=True)
class FreeSlip:
    """No shear stress, and a prescribed velocity along the outward normal."""

    outflow: Field = 0.0


@dataclass(frozen=True)
class Traction:
    """A prescribed force per area, (2 mu e - p I) n. Without a value the side is stress-free."""

    value: Field | None = None


Condition = NoSlip | Velocity | FreeSlip | Traction


def by_side(domain: Domain, boundary: Condition | Mapping[str, Condition]) -> dict[str, Condition]:
    """One condition for each side. The key "all" stands for the sides that are not named."""
    given = dict(boundary) if isinstance(boundary, Mapping) else {"all": boundary}
    for side, condition in given.items():
        if side != "all":
            domain.side(side)
        if not isinstance(condition, Condition):
            raise TypeError(f"side {side!r} needs NoSlip(), FreeSlip(), Velocity(v) or Traction(t), not {condition!r}")
    if "all" not in given and (missing := [side for side in domain.sides if side not in given]):
        raise ValueError(f"no boundary condition is given for {', '.join(missing)}")
    return {side: given[side if side in given else "all"] for side in domain.sides}


def _on_side(nodes: Nodes, side: str) -> np.ndarray:
    axis, end = nodes.forest.domain.sides[side]
    return np.flatnonzero(nodes.coordinates[1][:, axis] == end)


@kernel
def _project(x: np.ndarray, dirichlet: np.ndarray, free_slip: np.ndarray, normals: np.ndarray, unit: tuple) -> None:
    width = len(unit)
    for node in dirichlet:
        for i in range(width):
            x[node * width + i] = 0
    for k, node in enumerate(free_slip):
        along = 0.0
        for i in range(width):
            along += normals[k, i] * x[node * width + i]
        for i in range(width):
            x[node * width + i] -= along * normals[k, i]


class Constraints:
    """Holds owned nodes still on the `dirichlet` sides, and lets them move only tangentially on the `free_slip` ones.

    Sides meet at right angles, so a node on two free-slip sides is projected once for each.
    """

    def __init__(self, nodes: Nodes, width: int, dirichlet: Iterable[str], free_slip: Iterable[str] = ()) -> None:
        self.nodes, self.width = nodes, width
        self.size, self.owned = nodes.size * width, nodes.owned * width
        none = np.empty(0, dtype=np.int64)
        self.dirichlet = np.unique(np.concatenate([none, *(_on_side(nodes, side) for side in dirichlet)]))
        rows = {side: _on_side(nodes, side) for side in free_slip}
        self.free_slip = np.concatenate([none, *rows.values()])
        normals = (nodes.forest.domain.normal(side, nodes.positions[rows[side]]) for side in rows)
        self.normals = np.concatenate([np.empty((0, width)), *normals])

    @classmethod
    def of_velocity(cls, nodes: Nodes, conditions: Mapping[str, Condition]) -> "Constraints":
        """The constraints that boundary conditions put on the velocity."""
        return cls(nodes, nodes.dim, sides_with(conditions, NoSlip, Velocity), sides_with(conditions, FreeSlip))

    def project(self, x: np.ndarray) -> None:
        """Zero the Dirichlet nodes, and the normal component at free-slip nodes."""
        _project(x, self.dirichlet, self.free_slip, self.normals, (0,) * self.width)

    def expand(self, x: np.ndarray) -> None:
        """Project, then fill in the ghosts and the hanging nodes."""
        self.project(x)
        self.nodes.expand(x)

    def collect(self, y: np.ndarray) -> None:
        """The transpose of `expand`."""
        self.nodes.collect(y)
        self.project(y)

    def projectors(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The projection at local nodes, as matrices: shape (nodes, width, width)."""
        columns = np.tile(np.eye(self.width)[:, None], (1, self.nodes.size, 1))
        for column in columns:
            self.project(column.reshape(-1))
            self.nodes.halo.fill(column)
        return columns[:, rows].transpose(1, 2, 0)


def sides_with(conditions: Mapping[str, Condition], *kinds: type) -> list[str]:
    """The sides whose condition is of one of these kinds."""
    return [side for side, condition in conditions.items() if isinstance(condition, kinds)]


def prescribed_velocity(nodes: Nodes, conditions: Mapping[str, Condition]) -> np.ndarray:
    """A velocity that meets the conditions and is zero inside.

    Where sides meet, a whole velocity overrides an outflow, and no slip overrides both, so that walls do not leak.
    """
    velocity = np.zeros((nodes.size, nodes.dim))
    for kind in (FreeSlip, Velocity, NoSlip):
        for side in sides_with(conditions, kind):
            rows, condition = _on_side(nodes, side), conditions[side]
            x = nodes.positions[rows]
            if isinstance(condition, FreeSlip):
                outflow = sample(f"the outflow on {side!r}", condition.outflow, x, nodes.comm)
                velocity[rows] += outflow[:, None] * nodes.forest.domain.normal(side, x)
            elif isinstance(condition, Velocity):
                velocity[rows] = sample(f"the velocity on {side!r}", condition.value, x, nodes.comm, rank=1)
            else:
                velocity[rows] = 0
    nodes.expand(velocity)
    return velocity.ravel()


def traction_load(mesh: Mesh, nodes: Nodes, conditions: Mapping[str, Condition]) -> np.ndarray:
    """The tractions integrated against the local shape functions."""
    load = np.zeros((nodes.size, nodes.dim))
    on_face, weights = cube.tensor_rule(cube.gauss(nodes.degree + 1), nodes.dim - 1)
    for side, condition in conditions.items():
        if not isinstance(condition, Traction) or condition.value is None:
            continue
        axis, end = nodes.forest.domain.sides[side]
        xi = np.insert(on_face, axis, end, axis=1)
        cells = nodes.cells[mesh.touches(side)]
        values, corners = cube.shape_values(nodes.degree, xi), nodes.positions[cells]
        tangents = np.einsum("qna,cni->cqai", np.delete(cube.shape_gradients(nodes.degree, xi), axis, 2), corners)
        area = weights * np.sqrt(np.linalg.det(tangents @ tangents.swapaxes(2, 3)))
        traction = sample(f"the traction on {side!r}", condition.value, values @ corners, nodes.comm, rank=1)
        np.add.at(load, cells, values.T @ (area[..., None] * traction))
    return load.ravel()
