"""Whether a saved result may be replaced without a copy: only by one of the same problem that is no worse."""

import json
from pathlib import Path

import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.results.store import netcdf
from pdeinfer.results.summary import FORMAT, Record

_NOT_THE_PROBLEM = dict.fromkeys(("title", "engine", "predict", "simulate"))
_LEAST_SHARE = 0.6  # of the draws; one seed may need fewer than another
_MOST_SHIFT = 0.5  # in sd; beyond it something has changed that no file shows, such as the user's solver


def supersedes(tree: xr.DataTree, file: Path) -> bool:
    """Whether nothing is lost when `tree` replaces the result in `file`. False if that cannot be read for sure."""
    try:
        if not netcdf.verify(file):
            return False
        with netcdf.opened(file) as old:
            return bool(
                old.attrs["format"] <= FORMAT
                and _same_problem(tree["problem_state"].to_dataset(), old["problem_state"].to_dataset())
                and _no_worse(json.loads(tree.attrs["summary"]), json.loads(old.attrs["summary"]))
            )
    except (OSError, InputError):
        return False


def is_cut_short(record: Record) -> bool:
    """Whether Ctrl-C, the time limit or a broken executor ended the run before its result could be trusted."""
    return not record["trusted"] and bool(record["interrupted"] or record["engine_details"].get("stopped_early"))


def _same_problem(new: xr.Dataset, old: xr.Dataset) -> bool:
    def stated(state: xr.Dataset) -> list[object]:
        packed = json.loads(state.attrs["text"])
        return [packed["keys"] | _NOT_THE_PROBLEM, packed["index"]]

    return stated(new) == stated(old) and new.equals(old)


def _no_worse(new: Record, old: Record) -> bool:
    share = new["chains"] * new["draws"] / (old["chains"] * old["draws"])
    if new["model"] != old["model"]:
        return False
    if old["trusted"]:
        shifts = (abs(new["unknowns"][name]["mean"] - was["mean"]) / was["sd"] for name, was in old["unknowns"].items())
        return new["trusted"] and share >= _LEAST_SHARE and max(shifts, default=0) <= _MOST_SHIFT
    return new["trusted"] or (new["engine"] == old["engine"] and share >= 1 and is_cut_short(new) <= is_cut_short(old))
