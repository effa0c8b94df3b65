"""Numbers that stand for a gap, such as -9999, told by how they stand apart from the rest of their column.

Distance alone shows nothing, since spikes and heavy tails are real. A mark is also made up, and that leaves signs.
"""

import re
from itertools import product

import numpy as np

_MOST = 3  # different marks at either end of a column
_INTEGER_ENDS = {2**bits - less for bits in (15, 16, 31, 32) for less in (0, 1, 2)}


def suspected_marks(numbers: np.ndarray, *, measured: bool) -> list[float]:
    """The extreme values that look like marks. Unless they are `measured`, round values that recur do not."""
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if len(distinct) == 1:
        return distinct.tolist() if len(numbers) > 1 and abs(distinct[0]) >= 999 and _is_code(distinct[0]) else []
    for low, high in sorted(product(range(_MOST + 1), repeat=2), key=sum)[1:]:
        rest, ends = distinct[low : max(len(distinct) - high, 0)], [*distinct[:low], *distinct[::-1][:high]]
        if len(rest) and all(_is_mark(value, rest, numbers, measured) for value in ends):
            return [float(value) for value in ends]
    return []


def _is_code(value: float) -> bool:
    """Whether it is a run of nines or of one digit, absolute zero, or the end of an integer type's range."""
    digits = f"{abs(value):.6e}"[:8].replace(".", "")
    nines = re.fullmatch(r"999+(25)?0*" if value % 1 else r"\d?999+0*", digits) and abs(value) > 9
    run = re.fullmatch(r"-(\d)\1{2,}|(\d)\2{3,}", f"{value:.15g}".replace(".", "") if value <= -10 else f"{value:.15g}")
    scaled = any(round(abs(value) * 10**decimals, 6) in _INTEGER_ENDS for decimals in range(3))  # as loggers store them
    return bool(nines or run) or scaled or value == -273.15


def _is_mark(value: float, rest: np.ndarray, numbers: np.ndarray, measured: bool) -> bool:
    """`rest` holds the other distinct values, in order."""
    distance = max(rest[0] - value, value - rest[-1])
    bulk = rest[len(rest) // 20 : len(rest) - len(rest) // 20]  # a few spikes must not hide a mark
    apart = distance / max(np.ptp(bulk), np.abs(bulk).max() / 2, 1e-300 * distance)
    wrong_sign = value < 0 <= rest[0]
    if _is_code(value):
        digits = f"{value:f}".replace(".", "")
        if value < 0:
            return apart > 1 or (wrong_sign and (value <= -99 or "999" in digits))
        # 999 may well follow 450, 200 and 90: it must also be far for the steps at that end.
        far = apart > 1 and distance > 3 * np.ptp(rest[-2:] if value > rest[-1] else rest[:2])
        return apart > 5 or (far and "999" in digits)
    if measured and wrong_sign and len(rest) > 4 and apart > 1 and re.fullmatch(r"-9+(\.9+)?", f"{value:.7g}"):
        return True
    if abs(value) >= 1e15 and apart > 1e8:  # the fill values of floating-point formats
        return True
    if apart < 10 or value == 0:
        return False
    if abs(value) == 99 and (value < 0 or np.any(bulk % 1)):
        return True
    signs = (
        value % 1 == 0 and np.mean(bulk % 1 != 0) > 0.5,  # a whole number among decimals
        wrong_sign,
        value < 0 < rest[-1] and apart > 300,
        len(rest) > 4 and apart > 1e4 and value == float(f"{value:.0e}"),  # a lone digit, then zeros
        len(rest) > 4 and np.count_nonzero(np.diff(np.flatnonzero(numbers == value)) > 1) > 0,  # it recurs exactly
    )
    return measured and len(rest) > 1 and sum(map(bool, signs)) >= 2
