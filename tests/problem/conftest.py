import pytest

from pdeinfer.problem_file import Problem
from pdeinfer.symbolic.calculus import evaluate
from pdeinfer.symbolic.expression import Field


@pytest.fixture
def value_of():
    """Evaluates an expression. A derivative of a field is given as u_xx."""

    def value(expression, **symbols):
        def lookup(leaf):
            return symbols[leaf.name + (f"_{''.join(leaf.axes)}" if isinstance(leaf, Field) and leaf.axes else "")]

        return evaluate(expression, lookup)

    return value


@pytest.fixture
def read(tmp_path):
    """The statement of a problem whose one table has this content."""

    def statement(content, name="table.csv", domain=None, fields=("u",), **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = {"file": tmp_path / name} | keys
        return Problem(fields=fields, domain=domain or {"x": [0, 10]}, data=data).statement

    return statement
