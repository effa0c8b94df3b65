"""Marks for a gap are queried, and honest data are not."""

import numpy as np
import pytest

from pdeinfer.errors import InputError
from pdeinfer.problem.gaps import suspected_marks
from pdeinfer.problem_file import Problem

RANDOM = np.random.default_rng(0)
LEVELS = np.round(1.5 + 0.3 * RANDOM.standard_normal(60), 2)
PRESSURES = np.round(101325 + 300 * RANDOM.standard_normal(60))


@pytest.mark.parametrize(
    ("column", "marks"),
    [
        *((LEVELS, [mark]) for mark in (-7999, -32768, 65535, 6999, -999.25, 99.99, 99, -99, -8888, -1234, -127)),
        *((LEVELS - 1.5, [mark]) for mark in (-9999.9, 1e20, -3.4e38, 9.96921e36, -2147483648, -5000)),
        *((LEVELS + 10, [mark]) for mark in (-88.8, -273.15, -327.68, 6553.5, 1e10, -9.9)),
        (LEVELS, [-9999, -7999, 9999]),
        (LEVELS, [850, 850]),
        (PRESSURES, [-999]),
        (PRESSURES, [999999]),
        (np.linspace(0, 359, 60), [999]),
        (np.exp(4 * RANDOM.standard_normal(60)), [-999]),
        (np.append(LEVELS, 40000.37), [-9999]),
    ],
)
def test_marks_stand_apart(column, marks):
    column = column.copy()
    column[5 : 5 + 7 * len(marks) : 7] = marks
    found = suspected_marks(column, measured=True)
    assert found and set(found) <= set(marks)


@pytest.mark.parametrize("size", [3, 10, 100, 3000])
@pytest.mark.parametrize("digits", [1, 3, 12])
def test_honest_data_raise_no_alarm(size, digits):
    random, steps = np.random.default_rng(size + digits), np.arange(size)
    for _ in range(20):
        noise = random.standard_normal(size)
        for column in (
            random.standard_cauchy(size),
            np.exp(3 * noise),
            1000 * 10.0 ** -(12 * steps / size),
            -1e6 * 10.0 ** -(12 * steps / size),
            np.where(steps == size // 2, 500, 1 + 0.1 * noise),
            np.where(steps == size // 2, 1e4, 0),
            np.where(steps < size // 2, 0, 788 + noise),
            np.where(steps < size // 2, 20, 300 + 0.1 * noise),
            np.where(steps % 4 < 2, -5, 1000),
            1e21 * (1 + 0.1 * noise),
            2.0 ** (steps % 17),
            999 + noise,
        ):
            assert not suspected_marks(np.round(column, digits), measured=True), column


@pytest.mark.parametrize("column", [[999, 450, 200, 90], [99.9, 50.1, 25, 12.4], [-33.3, 182.8, 849.5]])
def test_a_value_that_only_looks_like_a_code_raises_no_alarm(column):
    assert not suspected_marks(np.array(column), measured=True)


def test_the_guard_stays_on_until_each_mark_is_settled(read):
    content = "x,value\n1,1.2\n2,-9999\n3,ERR\n4,1.3\n5,6999\n"
    with pytest.raises(InputError, match=r"line 6.*6999 looks like a mark.*not_missing = \[6999\]"):
        read(content, missing=[-9999, "ERR"])
    assert read(content, missing=[-9999, "ERR", 6999]).tables[0].value.tolist() == [1.2, 1.3]
    assert read(content, missing=[-9999, "ERR"], not_missing=6999).tables[0].value.tolist() == [1.2, 1.3, 6999]


def test_a_dead_sensor_is_queried(read):
    with pytest.raises(InputError, match="column 'b': -9999 looks like"):
        read(
            "t,a,b\n0,1,-9999\n1,2,-9999\n",
            domain={"x": [0, 1], "t": [0, 1]},
            columns={"value": ["a", "b"]},
            at={"x": [0, 1]},
        )


@pytest.mark.parametrize("kind", [int, float, str])
def test_masked_values_are_gaps(kind):
    table = {"x": [1, 2, 3], "value": np.ma.array([4, 5, 6], kind, mask=[0, 1, 0])}
    assert Problem(fields=["u"], domain={"x": [0, 9]}, data={"table": table}).statement.tables[0].value.tolist() == [
        4,
        6,
    ]
