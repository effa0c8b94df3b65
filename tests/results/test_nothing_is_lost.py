"""A result outlives a worse one and a failed write, and damage to its file always shows."""

import errno
import json
import resource
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

from pdeinfer import InputError, load_result
from pdeinfer.posterior.checks import Check
from pdeinfer.results.result import Result

FAILED = [Check("convergence", False, "far apart")]


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(Result, "report", lambda *_: '<meta name="generator" content="pdeinfer">')


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ({}, {"checks": FAILED}, True),
        ({}, {"interrupted": True}, True),
        ({}, {"draws": 100}, True),
        ({}, {"problem": {"seed": 1}}, True),
        ({}, {"problem": {"unknowns": {"a": "Normal(0, 6)", "b": "Normal(0, 5)"}}}, True),
        ({"checks": FAILED}, {"checks": FAILED, "details": {"stopped_early": True}}, True),
        ({"checks": FAILED}, {"checks": FAILED, "engine": "vi"}, True),
        ({"interrupted": True}, {"interrupted": True, "draws": 10}, True),
        ({"interrupted": True, "draws": 10}, {"interrupted": True}, False),
        ({"checks": FAILED}, {}, False),
        ({}, {"problem": {"title": "Again", "engine": {"seed": 5}}}, False),
    ],
)
def test_only_a_result_that_is_no_worse_replaces_another(exact, tmp_path, caplog, old, new, is_kept):
    def solved(problem=(), draws=200, **keys):
        return exact.solve(exact.line(**dict(problem)), draws, **keys)

    first, second = solved(**old), solved(**new)
    first.save(tmp_path)
    before = files(tmp_path)
    assert second.save(tmp_path) == [tmp_path / "kept-1"] * is_kept
    assert json.loads(files(tmp_path)["summary.json"]) == second.to_dict()
    assert (tmp_path / "kept-1").exists() == (str(tmp_path / "kept-1") in caplog.text) == is_kept
    if is_kept:
        assert files(tmp_path / "kept-1") == before
        xr.testing.assert_equal(load_result(tmp_path / "kept-1").predict("a + b"), first.predict("a + b"))


@pytest.mark.parametrize("fault", ["damaged", "newer", "without checksums"])
def test_a_result_that_cannot_be_judged_is_kept(line, tmp_path, fault):
    newer = Result(line.tree.copy())
    newer.tree.attrs = newer.tree.attrs | {"format": 99}
    (newer if fault == "newer" else line).save(tmp_path)
    if fault == "damaged":
        (tmp_path / "posterior.nc").write_bytes(bytes(5000))
    elif fault == "without checksums":
        shutil.copy(Path(__file__).parent / "stored" / "kernel-1.nc", tmp_path / "posterior.nc")
    before = files(tmp_path)
    assert [*map(files, line.save(tmp_path))] == [before]


def test_a_write_past_the_limit_of_size_changes_nothing(line, tmp_path):
    line.save(tmp_path)
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write to") as failure:
            line.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert files(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == 3


def test_damage_anywhere_is_found(exact, tmp_path):
    exact.solve(exact.line(rows=5), draws=10).save(tmp_path)
    file = tmp_path / "posterior.nc"
    whole = file.read_bytes()
    places = [*range(0, len(whole), 4096), *range(1, 49, 4), len(whole) - 33, len(whole) - 1, len(whole) - 4096]
    for place in places:
        zeros = (whole[:place] + bytes(4096) + whole[place + 4096 :])[: len(whole)]
        flipped = whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]
        for damaged in {zeros, flipped, whole[:place]} - {whole, whole[:-32]}:  # the last lacks only its SHA-256
            file.write_bytes(damaged)
            with pytest.raises(InputError, match=r"^\S+posterior\.nc is damaged.*\Z"):
                load_result(tmp_path)


def test_other_programs_read_the_file_test_its_arrays_and_may_rewrite_it(line, tmp_path):
    import arviz

    line.save(tmp_path)
    file = tmp_path / "posterior.nc"
    for read in (arviz.from_netcdf, xr.open_datatree):
        with read(file) as tree:
            np.testing.assert_array_equal(tree["posterior"]["a"], line.tree["posterior"]["a"])
            tree.to_netcdf(tmp_path / "copy.nc")
        assert load_result(tmp_path / "copy.nc").to_dict() == line.to_dict()
    with h5py.File(file) as stored:
        place = stored["latents/latent"].id.get_chunk_info(0).byte_offset
    with file.open("r+b") as stream:
        stream.seek(place)
        stream.write(bytes(64))
    with xr.open_datatree(file) as tree, pytest.raises(OSError, match="filter"):
        tree.load()
