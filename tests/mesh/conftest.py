import itertools

import numpy as np
import pytest

RING = [(0, 0), (1, 0), (1, 1), (0, 1)]


@pytest.fixture(scope="session")
def grid():
    """The points and cells of the unit square or cube, cut `count` times along each axis."""

    def make(cell_type, count):
        dimension = 2 if cell_type in ("triangle", "quad") else 3
        if cell_type in ("triangle", "tetra"):
            steps = np.eye(dimension, dtype=int)
            paths = [np.cumsum([0 * steps[0], *order], axis=0) for order in itertools.permutations(steps)]
        else:
            paths = [RING if dimension == 2 else [(*each, z) for z in (0, 1) for each in RING]]
        corners = np.indices([count] * dimension).reshape(dimension, -1).T[:, None, None] + paths
        points, cells = np.unique(corners.reshape(-1, dimension), axis=0, return_inverse=True)
        return points / count, cells.reshape(-1, len(paths[0]))

    return make
