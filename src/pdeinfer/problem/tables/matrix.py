"""A square matrix from a file with no header, or from its rows."""

from typing import Any

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.problem.files import Files
from pdeinfer.problem.keys import SourceKeys
from pdeinfer.problem.tables.columns import Columns
from pdeinfer.problem.tables.formats import read_sheet
from pdeinfer.problem.tables.sheet import Wanted


def read_matrix(given: Any, files: Files) -> np.ndarray:
    """The matrix in the file that `given` names, or in its rows."""
    if isinstance(given, str):
        keys = SourceKeys(file=given, missing=[])
        width = len(read_sheet(keys, Wanted([]), files).headers)
        columns = Columns(read_sheet(keys, Wanted(range(1, width + 1)), files), keys, has_units=False)
        given = np.transpose([columns.numbers(index) for index in range(width)])
    try:
        matrix = np.array(given, dtype=float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise InputError("expected a file's name, or rows of numbers that are equally long and have no gaps")
    return matrix
