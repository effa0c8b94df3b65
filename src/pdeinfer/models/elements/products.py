"""A sparse matrix times many columns, several times faster than SciPy's where the columns fill whole vectors."""

from typing import Any

import numpy as np

from pdeinfer.caches import jit
from pdeinfer.models.elements.lanes import LANES, aligned, less_product, load, product, store, zero_like


def times(matrix: Any, columns: np.ndarray) -> np.ndarray:
    """For a CSR or CSC matrix."""
    if columns.shape[1] % LANES or matrix.indices.dtype != np.int32:
        return matrix @ columns
    by_rows = matrix.format == "csr"
    result = aligned(1, matrix.shape[0], columns.shape[1], fill=None if by_rows else 0.0)
    source = np.require(columns, float, ["C", "W"])[None]
    _multiply(matrix.indptr, matrix.indices, matrix.data, source, result, by_rows)
    return result[0]


@jit()
def _multiply(starts, indices, weights, source, result, by_rows):  # type: ignore[no-untyped-def]
    for i in range(len(starts) - 1):
        for lane in range(0, source.shape[2], LANES):
            entries = range(np.uint64(starts[i]), np.uint64(starts[i + 1]))
            if by_rows:
                total = zero_like(source)
                for k in entries:
                    total = less_product(total, -weights[k], load(source, 0, indices[k], lane))
                store(result, 0, i, lane, total)
            else:
                value = product(load(source, 0, i, lane), -1.0)
                for k in entries:
                    store(
                        result, 0, indices[k], lane, less_product(load(result, 0, indices[k], lane), weights[k], value)
                    )
