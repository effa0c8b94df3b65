"""Polynomials on the reference cell [0, 1]^dim. In every tensor product the first axis varies fastest."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre


def lattice(count: int, dim: int) -> np.ndarray:
    """All multi-indices below `count`, shaped (count^dim, dim)."""
    return np.indices((count,) * dim).reshape(dim, count**dim)[::-1].T


@cache
def gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre points on [0, 1], and their weights."""
    points, weights = legendre.leggauss(count)
    return (points + 1) / 2, weights / 2


@cache
def lobatto(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Lobatto points, which are the elements' nodes, and their weights."""
    top = legendre.Legendre.basis(count - 1)
    points = np.concatenate([[-1], np.sort(top.deriv().roots().real), [1]])
    points = (points - points[::-1]) / 2
    return (points + 1) / 2, 1 / (count * (count - 1) * top(points) ** 2)


def tensor_rule(rule: tuple[np.ndarray, np.ndarray], dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights of the product of `dim` copies of a rule on [0, 1]."""
    index = lattice(len(rule[0]), dim)
    return rule[0][index], rule[1][index].prod(axis=1)


def lagrange(nodes: np.ndarray, x: np.ndarray, derivative: int = 0) -> np.ndarray:
    """The Lagrange polynomials of `nodes` at `x`, along a new last axis. Zeros and ones are exact."""
    coefficients = np.linalg.inv(legendre.legvander(2 * nodes - 1, len(nodes) - 1))
    coefficients = legendre.legder(coefficients, derivative, 2)
    table = legendre.legvander(2 * x - 1, len(coefficients) - 1) @ coefficients
    return np.where(np.abs(table - np.rint(table)) < 1e-13, np.rint(table), table)


def shape_values(degree: int, xi: np.ndarray, along: tuple[int, ...] = ()) -> np.ndarray:
    """The Q_degree shape functions, differentiated once `along` each of these axes, at points (n, dim): (n, nodes)."""
    values = np.ones((len(xi), 1))
    for axis in range(xi.shape[1]):
        factor = lagrange(lobatto(degree + 1)[0], xi[:, axis], along.count(axis))
        values = (factor[:, :, None] * values[:, None, :]).reshape(len(xi), (degree + 1) ** (axis + 1))
    return values


def shape_gradients(degree: int, xi: np.ndarray) -> np.ndarray:
    """The gradients of the shape functions at points (n, dim): (n, nodes, dim)."""
    return np.stack([shape_values(degree, xi, (axis,)) for axis in range(xi.shape[1])], axis=-1)


def pressure_modes(degree: int, xi: np.ndarray) -> np.ndarray:
    """An orthonormal basis of P_(degree-1), the constant first, at points (n, dim): shape (n, modes)."""
    powers = lattice(degree, xi.shape[1])
    powers = powers[powers.sum(axis=1) < degree]
    table = legendre.legvander(2 * xi - 1, degree - 1) * np.sqrt(2 * np.arange(degree) + 1)
    return table[:, np.arange(xi.shape[1]), powers].prod(axis=-1)
