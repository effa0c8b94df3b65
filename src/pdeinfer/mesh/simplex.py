"""The unit simplex: quadrature on it, and other cells cut into simplices."""

import numpy as np

from pdeinfer.mesh import cube

# By dimension and number of vertices, which are in Gmsh's order.
_PIECES = {
    (2, 4): np.array([(0, 1, 2), (0, 2, 3)]),
    (3, 8): np.array([(0, 1, 2, 6), (0, 2, 3, 6), (0, 3, 7, 6), (0, 7, 4, 6), (0, 4, 5, 6), (0, 5, 1, 6)]),
}


def pieces(vertices: np.ndarray, dimension: int) -> np.ndarray:
    """The vertices of cells or facets -> those of the simplices that fill them."""
    split = _PIECES.get((dimension, vertices.shape[1]))
    return vertices if split is None else vertices[:, split].reshape(-1, dimension + 1)


def sizes(corners: np.ndarray) -> np.ndarray:
    """The volumes of simplices (count, corners, axes), as multiples of the unit one."""
    edges = corners[:, 1:] - corners[:, :1]
    return np.sqrt(np.abs(np.linalg.det(edges @ edges.mT)))


def outside(corners: np.ndarray, points: np.ndarray) -> np.ndarray:
    """By what share of its size each simplex (count, corners, axes) misses its point: beside it, or off its plane."""
    edges, offsets = corners[:, 1:] - corners[:, :1], points - corners[:, 0]
    weights = np.vecmat(offsets, np.linalg.pinv(edges))
    height = np.linalg.norm(offsets - np.vecmat(weights, edges), axis=1) / np.linalg.norm(edges, axis=2).max(axis=1)
    return np.max([-weights.min(axis=1), weights.sum(axis=1) - 1, height], axis=0)


def scattered(corners: np.ndarray, count: int) -> np.ndarray:
    """`count` points, spread evenly over the simplices (count, corners, axes)."""
    volumes = sizes(corners)
    chosen = np.searchsorted(np.cumsum(volumes) / volumes.sum(), (np.arange(count) + 0.5) / count)
    shares = np.random.default_rng(count).dirichlet(np.ones(corners.shape[1]), count)
    return np.einsum("pc,pcx->px", shares, corners[chosen])


def collapsed(points: np.ndarray) -> np.ndarray:
    """Points of the unit cube, mapped onto the unit simplex. Each axis shrinks those before it."""
    shrunk = np.array(points, float)
    for axis in range(1, points.shape[1]):
        shrunk[:, :axis] *= 1 - points[:, axis, None]
    return shrunk


def gauss(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights, exact for degree 2 * count - 1: Jacobi's weights take up the collapse."""
    from scipy.special import roots_jacobi

    points, weights = np.zeros((count**dimension, dimension)), np.ones(count**dimension)
    for axis, index in enumerate(cube.lattice(count, dimension).T):
        roots, masses = roots_jacobi(count, axis, 0)
        points[:, axis] = (roots[index] + 1) / 2
        weights *= masses[index] / 2 ** (axis + 1)
    return collapsed(points), weights
