"""Where compiled code is kept between runs. Without a safe place to write, it is made afresh."""

import functools
import hashlib
import inspect
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

UNITS_VARIABLE = "PDEINFER_UNITS_CACHE_DIR"
JAX_BYTES = 200_000_000  # JAX lists the whole cache for each new entry, so a larger one would slow a first run


def use_caches() -> None:
    """Give JAX and Pint their caches through the environment, which worker processes inherit."""
    for variable, name in (("JAX_COMPILATION_CACHE_DIR", "xla"), (UNITS_VARIABLE, "units")):
        if variable not in os.environ and (folder := _own_folder(name)):
            os.environ[variable] = str(folder)
            if name == "xla":  # a folder that the user names may hold other programs' entries
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(JAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def jit(*signature: str, traces: Any = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `njit` without the interpreter lock, cached on disk if there is a safe place for that.

    `traces` is a Python function whose work is compiled into the kernel.
    """
    import numba

    njit: Any = numba.njit

    def compiled(function: Callable[..., Any]) -> Any:
        # Numba sees only the kernel's own file change. Its name selects the cache file and the linker symbol.
        function.__qualname__ += "_" + _sources_digest(function.__module__, (traces or function).__module__)
        try:
            folder = Path(njit(cache=True)(function).stats.cache_path)
            cache = "NUMBA_CACHE_DIR" in os.environ or folder.name == "__pycache__" or _is_private(folder)
        except RuntimeError:  # Numba found no folder that it can write to
            cache = False
        return njit(*signature, cache=cache, nogil=True, **options)(function)

    return compiled


@functools.cache
def _sources_digest(*names: str) -> str:
    """A digest of these modules' source, and of the package's modules that they import from."""
    modules = [sys.modules[name] for name in names]
    used = {*modules, *(inspect.getmodule(value) for module in modules for value in vars(module).values())}
    files = sorted(inspect.getfile(module) for module in used if module and module.__name__.startswith("pdeinfer."))
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:12]


def _own_folder(name: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # the second if the user has no home
        folder = Path(platformdirs.user_cache_dir("pdeinfer")) / name
        if folder.is_absolute():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and _is_private(folder):
                return folder
    return None


def _is_private(folder: Path) -> bool:
    """Whether no stranger can put files there, as one could with HOME=/tmp. A cache's contents are run as code."""
    if os.name != "posix":
        return True
    owners: set[int] = set()  # of the folders below the one in hand
    for path in (folder.resolve(), *folder.resolve().parents):
        status = path.stat()
        guarded = status.st_mode & stat.S_ISVTX and owners and owners <= {0, os.getuid()}
        if status.st_mode & stat.S_IWOTH and not guarded:
            return False
        owners.add(status.st_uid)
    return True
