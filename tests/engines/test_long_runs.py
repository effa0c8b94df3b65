"""Checkpoints and executors: however a run is stopped, resumed or spread, its draws are the same."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

import pdeinfer
from pdeinfer.engines.execution.checkpoint import Checkpoint
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.mcmc import record
from pdeinfer.engines.mcmc.chains import run_chains
from pdeinfer.errors import InputError


class State(NamedTuple):
    latent: np.ndarray
    step: float


@dataclass(frozen=True)
class Autoregressive:
    """Exact for the prior. It asks to be tuned anew until it is `careful`."""

    careful: bool = False
    chunk: int = 50

    def warm_up(self, start, rng, stop):
        return State(start.astype(np.float32), 0.3 if stop() else rng.uniform(0.4, 0.5) + 0.1 * self.careful)

    def advance(self, state, rng, count):
        latents = [state.latent]
        for kick in rng.standard_normal((count, len(state.latent)), np.float32):
            latents.append((1 - state.step**2) ** 0.5 * latents[-1] + state.step * kick)
        return state._replace(latent=latents[-1]), np.array(latents[1:]), {"step_size": np.full(count, state.step)}

    def more_careful(self, stats):
        return None if self.careful else replace(self, careful=True)


class Killed(BaseException):
    """Nothing catches it, so nothing is tidied up."""


def kill():
    raise Killed


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def after(chunks, action):
    calls = []

    def progress(stage, fraction):
        calls.extend([stage] * (stage == "sampling"))
        if stage == "sampling" and len(calls) == chunks:
            action()

    return progress


@pytest.fixture
def sample(toy, monkeypatch):
    monkeypatch.setattr(record, "MOST_BYTES", 100_000)  # so that the record is thinned on the way
    posterior = toy.posterior(np.zeros((0, 2)), [], 1.0)
    return lambda **run: run_chains("toy", posterior, Autoregressive(), np.eye(4, 2), Run(**run))


def assert_same(draws, unbroken):
    np.testing.assert_array_equal(draws.latents, unbroken.latents, strict=True)
    np.testing.assert_array_equal(draws.stats["step_size"], unbroken.stats["step_size"])
    assert (draws.checks, draws.ess) == (unbroken.checks, unbroken.ess)


@pytest.mark.parametrize("chunks", [2, 5, 6, 9, 25])
def test_a_killed_run_resumes_to_the_same_draws(sample, tmp_path, chunks):
    unbroken, checkpoint = sample(), Checkpoint(tmp_path / "state", every=0)
    assert unbroken.details["retunings"] == 1
    assert unbroken.details["thinning"] > 1
    with pytest.raises(Killed), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "due", True)
        sample(checkpoint=checkpoint, progress=after(chunks, kill))
    resumed = sample(checkpoint=checkpoint)
    assert resumed.details["resumed_after"] == 50 * (chunks - 1 if chunks <= 5 else chunks - 5)
    assert_same(resumed, unbroken)


def test_ctrl_c_keeps_the_draws_and_a_checkpoint(sample, tmp_path):
    checkpoint = Checkpoint(tmp_path / "state")
    stopped = sample(checkpoint=checkpoint, progress=after(7, press_ctrl_c))
    assert stopped.interrupted
    assert stopped.latents.shape[1] == 150
    resumed = sample(checkpoint=checkpoint)
    assert resumed.details["resumed_after"] == 150
    assert_same(resumed, sample())


def test_a_warm_up_that_ran_out_of_time_is_not_resumed(sample, tmp_path):
    assert sample(checkpoint=Checkpoint(tmp_path / "state"), deadline=time.monotonic()).latents.shape[1] == 50
    assert not list(tmp_path.iterdir())


def test_a_foreign_or_damaged_checkpoint_is_not_used(tmp_path):
    checkpoint = Checkpoint(tmp_path / "state", "one problem")
    checkpoint.save("key", {"a": np.arange(1000)})
    assert checkpoint.load("key")["a"].sum() == 499_500
    assert checkpoint.load("other key") is None
    assert replace(checkpoint, identity="another").load("key") is None
    whole = checkpoint.path.read_bytes()
    for damaged in (b"", b"text", whole[:4000], whole[:4000] + b"\xff" + whole[4001:]):
        checkpoint.path.write_bytes(damaged)
        assert checkpoint.load("key") is None


def test_an_unwritable_checkpoint_does_not_end_the_run(sample, tmp_path):
    (tmp_path / "file").touch()
    draws = sample(checkpoint=Checkpoint(tmp_path / "file" / "state", every=0))
    assert [(check.name, check.verdict) for check in draws.checks if not check.passed] == [("checkpoint", "note")]


def test_an_executor_that_breaks_loses_no_draws(sample, tmp_path):
    class Fragile(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *arguments):
            self.tasks += 1
            if self.tasks > 26:
                raise BrokenExecutor("a worker died")
            return super().submit(*arguments)

    checkpoint = Checkpoint(tmp_path / "state")
    with Fragile(3) as executor:
        broken = sample(executor=executor, checkpoint=checkpoint)
    assert "a worker died" in broken.checks[-1].detail
    with ThreadPoolExecutor(2) as executor:
        resumed = sample(executor=executor, checkpoint=checkpoint)
    assert resumed.details["resumed_after"]
    assert_same(resumed, sample())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_are_refused_before_they_hang(sample):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(InputError, match="spawn"):
        sample(executor=pool)


def decay(**engine):
    times = np.linspace(0.1, 1, 8)
    return pdeinfer.Problem(
        fields=["u"],
        equations=["dt(u) = D*lap(u)"],
        initial=["u = sin(pi*x)"],
        domain={"x": [0, 1], "t": [0, 1]},
        boundary={"all": "u = 0"},
        unknowns={"D": "LogNormal(median=0.1, factor=2)"},
        data=[{"table": {"t": times, "value": np.exp(-times)}, "at": {"x": 0.5}, "observe": "u", "noise": 0.02}],
        engine={"ess": 100} | engine,
    )


def curve(**model):
    x = np.linspace(0, 1, 6)
    data = [{"table": {"x": x, "value": x**2}, "observe": "u", "noise": 0.2}]
    return pdeinfer.Problem(fields=["u"], domain={"x": [0, 1]}, data=data, model=model, engine={"kind": "hmc"})


REAL = [
    pytest.param(decay(kind="pcn"), id="elements-pcn"),
    pytest.param(decay(kind="nuts"), id="elements-nuts", marks=pytest.mark.slow),
    pytest.param(decay(kind="hmc").replace(model="kernel"), id="solved-kernel-hmc", marks=pytest.mark.slow),
    pytest.param(curve(kind="network", hidden=[10]), id="network-hmc", marks=pytest.mark.slow),
]


def assert_same_result(result, unbroken):
    assert result.trusted
    for name, expected in unbroken.tree["posterior"].data_vars.items():
        # Fields are solved in other batches, which can move the last bit of their single precision.
        ulps = int(expected.dtype == np.float32)
        np.testing.assert_array_max_ulp(result.tree["posterior"][name].values, expected.values, ulps)


@pytest.mark.parametrize("problem", REAL)
def test_real_models_resume_and_travel(problem, tmp_path):
    problem = problem.replace(engine=dict(problem.engine) | {"ess": 2000}) if not problem.equations else problem
    unbroken, state = pdeinfer.infer(problem), tmp_path / "state"
    assert pdeinfer.infer(problem, checkpoint=state, progress=after(1, press_ctrl_c)).interrupted
    with ThreadPoolExecutor(2) as executor:
        resumed = pdeinfer.infer(problem, checkpoint=state, executor=executor, max_time=900)
    assert resumed.to_dict()["engine_details"]["resumed_after"]
    assert_same_result(resumed, unbroken)


@pytest.mark.parametrize("engine", ["eki", "auto"])
def test_members_and_weighted_draws_go_to_the_executor(engine, tmp_path):
    log = tmp_path / "threads"

    def solver(values):
        with log.open("a") as file:
            print(threading.current_thread().name, file=file)
        return values["a"] * np.arange(3.0)

    data = [{"table": {"value": [0, 0.5, 1]}, "noise": 0.1}]
    problem = pdeinfer.Problem(unknowns={"a": "Normal(0, 1)"}, data=data, model=solver, engine=engine)
    with ThreadPoolExecutor(2, "elsewhere") as executor:
        result = pdeinfer.infer(problem, executor=executor)
    assert log.read_text().count("elsewhere") > {"auto": 100, "eki": 2000}.get(engine, 1000)
    assert_same_result(result, pdeinfer.infer(problem))


def test_a_checkpoint_of_other_data_is_not_resumed(tmp_path):
    problem, state = decay(kind="pcn"), tmp_path / "state"
    pdeinfer.infer(problem, checkpoint=state, progress=after(1, press_ctrl_c))
    changed = problem.with_values({"u": problem.statement.tables[0].value + 1e-3})
    again = pdeinfer.infer(changed, checkpoint=state, progress=after(1, press_ctrl_c))
    assert "resumed_after" not in again.to_dict()["engine_details"]


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_result():
    distributed = pytest.importorskip("distributed", reason="needs the dependency group `cluster`")
    problem, lost = decay(kind="pcn", ess=400), []
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):

        def kill_a_busy_worker():
            workers, deadline = client.run(os.getpid), time.monotonic() + 60
            while not lost and time.monotonic() < deadline:
                for address in [address for address, tasks in client.processing().items() if tasks][:1]:
                    os.kill(workers[address], signal.SIGKILL)
                    lost.append(address)

        progress = after(3, lambda: background.submit(kill_a_busy_worker))
        result = pdeinfer.infer(problem, executor=client.get_executor(), progress=progress)
        assert lost
        assert lost[0] not in client.nthreads()
    assert_same_result(result, pdeinfer.infer(problem))
