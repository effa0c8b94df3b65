"""How much memory this process may still take, and how long it keeps what it has freed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# By the type of the mount: the files of the limit and of the use, and the prefix of totals in memory.stat.
_CGROUP_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": ("memory.max", "memory.current", ""),
}
# The keys of glibc's mallopt, each with its value while memory is kept, and the one that glibc reaches by itself.
_ALLOCATOR = {
    "M_TRIM_THRESHOLD": (-1, 2**31 - 1, 2**26),
    "M_TOP_PAD": (-2, 2**26, 2**17),  # so that no thread gives up a heap, which is this large
    "M_MMAP_THRESHOLD": (-3, 2**25, 2**25),
    "M_MMAP_MAX": (-4, 0, 2**16),
}


@contextmanager
def reusing_freed() -> Iterator[None]:
    """Keep freed memory until the context ends. Else the kernel maps and clears the pages of each large array anew."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for key, keeping, _ in _ALLOCATOR.values():
        libc.mallopt(key, keeping)
    try:
        yield
    finally:
        for key, _, usual in _ALLOCATOR.values():
            libc.mallopt(key, usual)
        libc.malloc_trim(0)


def available_bytes(process: Path = Path("/proc/self")) -> int:
    """The least of what the machine has free and what each cgroup around the process (a container, a job) has left."""
    machine = psutil.virtual_memory()
    room = machine.available
    for folder, kind in _cgroups(process):
        limit_file, use_file, prefix = _CGROUP_FILES[kind]
        with suppress(OSError, ValueError):  # no such controller here, or a limit of "max"
            if (limit := int((folder / limit_file).read_text())) < machine.total:
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                room = min(room, limit - int((folder / use_file).read_text()) + page_cache)
    return max(room, 0)


def _cgroups(process: Path) -> Iterator[tuple[Path, str]]:
    """The folders of the process's memory cgroup and of its ancestors, each with the type of its mount."""
    try:
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:  # not Linux
        return
    for _, controllers, group in groups:
        kind = "cgroup" if "memory" in controllers.split(",") else None if controllers else "cgroup2"
        for _, _, _, root, mount_point, *_, mount_type, _, options in mounts:
            if mount_type == kind and (kind == "cgroup2" or "memory" in options.split(",")):
                # A container may see only its own part of the tree.
                inner = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                yield from ((mount_point / part, kind) for part in (inner, *inner.parents))
