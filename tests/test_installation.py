"""The package on machines that are not a developer's: read-only, in a container, without MPI or with the wrong one."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pdeinfer
from pdeinfer import caches, memory, ranks

MPIEXEC = Path(sys.executable).with_name("mpiexec")
OPEN_MPI = shutil.which("mpiexec.openmpi")
WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None\n"
COMMAND = "from pdeinfer.cli import main; main()"
KERNEL = "from pdeinfer.caches import jit\n\n@jit()\ndef double(x):\n    return 2 * x\n"
GB = 10**9


def python(code, *arguments, launcher=(), folder=None, **variables):
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    line = [*launcher, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, env=environment, cwd=folder, capture_output=True, text=True, timeout=900)


@pytest.fixture
def read_only(tmp_path):
    """The variables of such an install. A file stands wherever a cache folder would, which stops root too."""
    site = tmp_path / "site"
    shutil.copytree(Path(pdeinfer.__file__).parent, site / "pdeinfer", ignore=shutil.ignore_patterns("__pycache__"))
    (site / "kernel.py").write_text(KERNEL)
    for source in list(site.rglob("*.py")):
        source.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    unset = ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"]
    return dict.fromkeys([*unset, caches.UNITS_VARIABLE]) | {"PYTHONPATH": site, "HOME": tmp_path / "home"}


def test_kernels_compile_with_nowhere_to_cache_them(read_only):
    ran = python("import kernel, pdeinfer.stokes; print(kernel.double(21))", **read_only)
    assert ran.stdout == "42\n", ran.stderr


@pytest.mark.slow
def test_the_command_runs_with_nowhere_to_cache(read_only, tmp_path):
    file = pdeinfer.copy_example("oude-korendijk", tmp_path / "problem")
    pdeinfer.simulate(pdeinfer.load(file), seed=0).save(tmp_path / "data")
    ran = python(COMMAND, "run", file, "--data-dir", "data", folder=tmp_path, **read_only)
    assert ran.returncode == 0 and (tmp_path / "out" / "report.html").exists(), ran.stderr


@pytest.mark.parametrize(("mode", "cached"), [(0o755, True), (0o777, False)])
def test_numba_keeps_code_only_in_a_home_that_others_cannot_write_to(read_only, tmp_path, mode, cached):
    (home := tmp_path / "other").mkdir()
    home.chmod(mode)
    ran = python("import kernel; print(kernel.double(21))", **read_only | {"HOME": home})
    assert ran.stdout == "42\n" and any(home.rglob("*.nbc")) == cached


@pytest.fixture
def cache_home(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: tmp_path / name)
    return tmp_path


def test_the_cache_is_the_users_unless_the_environment_says_otherwise(cache_home):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    caches.use_caches()
    assert os.environ.pop("JAX_COMPILATION_CACHE_DIR") == "mine" and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ
    caches.use_caches()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(cache_home / "pdeinfer" / "xla")


@pytest.mark.parametrize(
    ("mode", "planted", "used"), [(0o777, False, False), (0o1777, False, True), (0o1777, True, False)]
)
def test_a_cache_in_a_shared_folder_is_used_only_if_no_other_user_can_change_it(cache_home, mode, planted, used):
    cache_home.chmod(mode)
    if planted:
        (cache_home / "pdeinfer").mkdir()
        (cache_home / "pdeinfer").chmod(0o777)
    caches.use_caches()
    assert ("JAX_COMPILATION_CACHE_DIR" in os.environ) == (caches.UNITS_VARIABLE in os.environ) == used


def test_the_cache_of_jax_stays_within_its_limit(tmp_path):
    code = (
        "from pdeinfer import caches; caches.JAX_BYTES = 20_000; caches.use_caches(); import jax, numpy\n"
        "for size in range(1, 30): jax.jit(jax.numpy.sin)(numpy.ones(size))"
    )
    ran = python(code, XDG_CACHE_HOME=tmp_path, JAX_COMPILATION_CACHE_DIR=None, JAX_COMPILATION_CACHE_MAX_SIZE=None)
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.rglob("*-cache")) <= 20_000, ran.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
def test_freed_memory_is_kept_for_the_next_array_and_given_back_afterwards():
    code = """
import numpy, psutil
from pdeinfer.memory import reusing_freed
def kept():
    numpy.ones(25_000_000)
    return psutil.Process().memory_info().rss - before > 1e8
before = psutil.Process().memory_info().rss
with reusing_freed():
    print(kept())
print(kept())
"""
    assert python(code).stdout.split() == ["True", "False"]


def version_1(limit, used, cached=0):
    stat = f"inactive_file 0\ntotal_inactive_file {cached}\ntotal_rss {used - cached}"
    return {"memory.limit_in_bytes": limit or 2**63 - 4096, "memory.usage_in_bytes": used, "memory.stat": stat}


def version_2(limit, used, cached=0):
    stat = f"anon {used - cached}\ninactive_file {cached}"
    return {"memory.max": limit or "max", "memory.current": used, "memory.stat": stat}


@pytest.mark.parametrize("files", [version_1, version_2])
@pytest.mark.parametrize(
    ("root", "groups", "expected"),
    [
        ("/", {"job": (None, GB), "job/step": (None, GB)}, 50 * GB),
        ("/", {"job": (None, GB), "job/step": (4 * GB, GB)}, 3 * GB),
        ("/", {"job": (8 * GB, 6 * GB), "job/step": (4 * GB, GB)}, 2 * GB),
        ("/", {"job": (8 * GB, 7 * GB, 5 * GB), "job/step": (None, GB), "other": (GB, GB)}, 6 * GB),
        ("/", {"job": (GB, 2 * GB)}, 0),
        ("/job/step", {"": (2 * GB, GB)}, GB),
    ],
)
def test_memory_is_what_the_tightest_cgroup_has_left(monkeypatch, tmp_path, files, root, groups, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=50 * GB))
    assert memory.available_bytes(tmp_path) == 50 * GB
    mount = tmp_path / "mount"
    for group, figures in groups.items():
        (mount / group).mkdir(parents=True)
        for name, value in files(*figures).items():
            (mount / group / name).write_text(f"{value}\n")
    first = files is version_1
    (tmp_path / "cgroup").write_text("5:cpu:/other\n4:memory:/job/step\n0::/\n" if first else "0::/job/step\n")
    kind = "cgroup cgroup rw,memory" if first else "cgroup2 cgroup2 rw"
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 sda rw\n9 1 0:3 {root} {mount} rw shared:4 - {kind}\n")
    assert memory.available_bytes(tmp_path) == expected


def test_the_stokes_solver_and_the_mantle_need_no_mpi():
    code = """
import pdeinfer, pdeinfer.models.mantle.snapshot, pdeinfer.models.mantle.meshing
from pdeinfer import stokes as st
problem = st.Stokes(st.Mesh(st.Box((0, 0), (1, 1), 4)), st.NoSlip())
pressure = problem.probe([[0.5, 0.25]]).pressure(problem.solve(1.0, (0, -2.0)).flow)
print(float(problem.mesh.comm.allreduce(pressure)[0]))
"""
    ran = python(WITHOUT_MPI + code, SLURM_NTASKS=8, SLURM_STEP_NUM_TASKS=1, PMIX_RANK=0)
    assert float(ran.stdout or "nan") == pytest.approx(0.5), ran.stderr  # hydrostatic, with a mean of zero


@pytest.mark.parametrize("launch", [{"OMPI_COMM_WORLD_SIZE": 4}, {"SLURM_STEP_NUM_TASKS": 4}, {"PMIX_RANK": 3}])
def test_a_launch_without_mpi4py_stops_unless_the_copies_are_to_be_independent(launch, tmp_path):
    ran = python(WITHOUT_MPI + COMMAND, "examples", "beam", tmp_path / "copy", **launch)
    assert ran.returncode == 2 and "pdeinfer[mpi]" in ran.stderr and not (tmp_path / "copy").exists()
    ran = python(WITHOUT_MPI + COMMAND, "examples", "beam", tmp_path / "copy", **launch, **{ranks.ALONE_VARIABLE: 1})
    assert ran.returncode == 0 and (tmp_path / "copy").exists()


def test_a_launch_that_the_loaded_mpi_does_not_see_stops():
    ran = python(COMMAND, "examples", SLURM_STEP_NUM_TASKS=4)
    assert ran.returncode == 2 and "one of 4 processes" in ran.stderr and "sees 1" in ran.stderr


def test_ranks_with_different_arguments_are_refused(tmp_path):
    code = f"import os, sys; sys.argv.append('copy' + os.environ['PMI_RANK']); {COMMAND}"
    ran = python(code, "examples", "beam", launcher=[MPIEXEC, "-n", "2"], folder=tmp_path)
    assert ran.returncode == 2 and ran.stderr.count("different arguments") == 1 and not any(tmp_path.iterdir())


@pytest.mark.skipif(not OPEN_MPI, reason="needs Debian's openmpi-bin")
def test_open_mpi_is_not_shadowed_by_an_installed_mpich():
    code = "from pdeinfer import ranks; total = ranks.world().allreduce(1); ranks.is_first() and print(total)"
    ran = python(code, launcher=[OPEN_MPI, "--allow-run-as-root", "--oversubscribe", "-n", "2"])
    assert ran.stdout == "2\n", ran.stderr


@pytest.mark.parametrize(("error", "said"), [("MemoryError", "error: out of memory"), ("KeyError", "KeyError")])
def test_a_rank_that_fails_alone_says_why_and_ends_the_others(error, said):
    code = (
        "import pdeinfer\nfrom pdeinfer import ranks\n"
        f"def load(*_, **__):\n    if not ranks.is_first(): raise {error}\n    ranks.world().Barrier()\n"
        "pdeinfer.load = load\n"
    )
    ran = python(code + COMMAND, "run", __file__, launcher=[MPIEXEC, "-n", "2"])
    assert ran.returncode == 1 and said in ran.stderr
