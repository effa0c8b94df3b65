"""Validation on real measurements."""

from pathlib import Path

import pytest

import pdeinfer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def variant(name, shared, **keys):
    problem = pdeinfer.load(EXAMPLES / name, shared / "data" / "measured")
    entry = problem.data[0]
    return problem.replace(data=[{key: getattr(entry, key) for key in entry.model_fields_set} | keys])


@pytest.mark.parametrize("well", ["P30", "P90"])
def test_one_well_does_not_predict_the_other_under_independent_noise(shared, well):
    result = pdeinfer.infer(variant("oude-korendijk", shared, holdout={"well": well}))
    print(result)
    assert (result.trusted, result.adequate) == (True, False)
    assert "held-out rows of oude_korendijk" in [check.name for check in result.checks if not check.passed]
    assert result.to_dict()["validation"][1]["rms_error"] == pytest.approx(0.09, abs=0.02)


@pytest.mark.parametrize(("well", "r", "t", "head"), [("P30", 30, 830, -1.088), ("P90", 90, 845, -0.716)])
def test_one_well_covers_the_other_under_the_default_noise(shared, well, r, t, head):
    problem = variant("oude-korendijk", shared, noise=None, holdout={"well": well})
    found = pdeinfer.infer(problem.replace(predict={"last": {"value": "h", "at": {"r": r, "t": t}}})).to_dict()
    (last,), held_out = found["predictions"]["last"], found["validation"][1]
    print(held_out, last, found["adequate"])
    assert held_out["coverage"] > 0.9
    assert last["q025_with_model_error"] < last["q025"] < last["q975"] < last["q975_with_model_error"]
    assert last["q025_with_model_error"] < head < last["q975_with_model_error"]


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["independent", None])
def test_may_predicts_the_soil_temperatures_of_june(shared, noise):
    result = pdeinfer.infer(variant("soil-temperature", shared, noise=noise))
    june = result.to_dict()["validation"][1]
    print(result)
    assert result.trusted
    assert june["rms_error"] < 0.35
    assert 0.9 < june["coverage"] < 0.99


@pytest.mark.slow
def test_cross_validation_prefers_correlated_errors_at_oude_korendijk(shared):
    candidates = {noise: variant("oude-korendijk", shared, noise=noise) for noise in ("independent", "correlated")}
    scores = pdeinfer.cross_validate(candidates).summary()
    print(scores.to_string())
    assert list(scores.index) == ["correlated", "independent"]
    assert scores.loc["independent", "behind"] > 2 * scores.loc["independent", "behind_error"]
