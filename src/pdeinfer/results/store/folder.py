"""Replacing a set of files in a folder together, so that files of two runs never stand side by side."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from pdeinfer import ranks
from pdeinfer.errors import InputError


def check_writable(folder: Path) -> None:
    """Refuse, before any work and without creating it, a folder that could not take the files."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"cannot write to {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def replace_together(
    folder: Path, writers: Mapping[str, Callable[[Path], object]], ours: Callable[[Path], bool]
) -> list[Path]:
    """Write every file or none. A file in the way that is not `ours` gets a new name; those names are returned.

    All old files leave before any new one arrives, and the last of `writers` is the first to leave and the last to
    arrive: even after a kill, its presence marks a complete set.
    """
    if not ranks.is_first():
        return []
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    done: list[tuple[Path, Path]] = []
    try:
        for name, write in writers.items():
            write(staging / name)
        old = [folder / name for name in reversed(list(writers)) if os.path.lexists(folder / name)]
        if old:  # a power cut must not take the old result and the new
            for name in writers:
                _flush(staging / name)
        leaving = [(path, staging / f"old-{path.name}" if ours(path) else _free_name(path)) for path in old]
        for source, target in leaving + [(staging / name, folder / name) for name in writers]:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(staging)
        raise
    shutil.rmtree(staging)
    return [target for _, target in leaving if target.parent == folder]


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _free_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
