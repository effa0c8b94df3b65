"""Summarising under a clock that only solves advance."""

import types

import numpy as np
import pytest

from pdeinfer.results import budget
from pdeinfer.results.predict import evaluation

QUESTIONS = {"end": {"value": "u", "at": {"x": 1}}, "then": {"value": "u", "at": {"x": 1}, "constants": {"gain": 2}}}


@pytest.fixture
def clock(line, monkeypatch):
    """Each solve takes a second."""
    fake, model = types.SimpleNamespace(now=0.0), type(line.posterior.model)
    fake.monotonic, observe = lambda: fake.now, model.observe

    def slowly(self, latents, *arguments):
        fake.now += len(latents)
        return observe(self, latents, *arguments)

    monkeypatch.setattr(model, "observe", slowly)
    for module in (budget, evaluation):
        monkeypatch.setattr(module, "time", fake)
    return fake


@pytest.mark.parametrize(("seconds", "trusted"), [(0, False), (100, False), (3000, True)])
def test_a_result_is_made_in_the_time_that_is_left(exact, clock, seconds, trusted):
    result = exact.solve(exact.line(predict=QUESTIONS), deadline=seconds)
    assert clock.now <= seconds + 20
    assert result.trusted == trusted
    assert any(check.name == "examination" for check in result.checks) != trusted
    posterior = result.tree["posterior"].dataset
    same = posterior[["a", "b"]].sel(draw=posterior["field_draw"])
    np.testing.assert_allclose(posterior["u"], same["a"] + same["b"] * posterior["x"], rtol=1e-6)
    assert result.predict("u").sizes["draw"] > posterior.sizes["field_draw"] or trusted


def test_ample_time_changes_nothing(exact, clock):
    limited, free = (exact.solve(exact.line(predict=QUESTIONS), deadline=each) for each in (1e5, np.inf))
    assert limited.tree.equals(free.tree)


def test_plots_that_were_left_out_are_drawn_on_demand(line, tmp_path):
    line.save(tmp_path, max_time=-1)
    assert "<img" not in (tmp_path / "report.html").read_text()
    assert "<img" in line.report()
