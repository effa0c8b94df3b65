from pathlib import Path

import numpy as np
import pytest

import pdeinfer
from pdeinfer.mantle import MantleModel


def test_the_truth_is_solved_on_the_halved_mesh_and_measured_viscosities_stay():
    small = pdeinfer.load(Path(__file__).with_name("small.toml"))
    keys = small.mantle.model_dump(exclude_unset=True) | {"regions": {"deep": {"viscosity": 1e22}}}
    problem = small.replace(mantle=keys, simulate={"refine": 1})
    made = pdeinfer.simulate(problem, noise=0)
    deep, velocities = made.problem.statement.tables
    coarse, fine = (MantleModel(problem.statement, refine).observe(np.zeros((1, 2)))[0, 1:] for refine in (0, 1))
    assert velocities.value == pytest.approx(fine, rel=1e-6) and velocities.value != pytest.approx(coarse, rel=1e-4)
    assert deep.value == pytest.approx([22]) and made.notes[-1].endswith("stay as measured: deep")
