"""Replacing a set of files in a folder together, so that files of two runs never stand side by side."""

import errno
import filecmp
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pdeinfer import ranks
from pdeinfer.errors import InputError

log = logging.getLogger(__name__)

type Writers = Mapping[str, Callable[[Path], object]]  # by the name of the file


def check_writable(folder: Path) -> None:
    """Refuse, before any work and without creating it, a folder that could not take the files."""
    try:
        tempfile.TemporaryFile(dir=_nearest_folder(folder)).close()
    except OSError as error:
        kind = OSError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(f"cannot write to {folder}: {error.strerror}") from None


def replace_together(
    folder: Path, writers: Writers, ours: Callable[[Path], bool], superseded: bool | None = None
) -> list[Path]:
    """Write every file or none, and return the new paths of what was in the way and has been kept.

    If some old file is `ours`, the old files move to a folder kept-N, unless they are `superseded`; by default they are
    if the new ones are the same. Any other file that is not `ours` gets a new name.

    All old files leave before any new one arrives, and the last of `writers` is the first to leave and the last to
    arrive: even after a kill, its presence marks a complete set.
    """
    if not ranks.is_first():
        return []
    _nearest_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        kept = _replace(folder, writers, ours, superseded)
    except OSError as error:
        failure = OSError(f"cannot write to {folder}: {error.strerror or error}; what was there is unchanged")
        failure.errno = error.errno
        raise failure from error
    for path in kept:
        log.warning(kept_in_words(path))
    return kept


def kept_in_words(path: Path) -> str:
    """What to tell the user of a path that `replace_together` returned."""
    if path.is_dir():
        return f"the earlier result is kept in {path}"
    return f"a file that was in the way is now {path}"


def _replace(folder: Path, writers: Writers, ours: Callable[[Path], bool], superseded: bool | None) -> list[Path]:
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    copy = _free_name(folder, "kept")
    done: list[tuple[Path, Path]] = []
    try:
        for name, write in writers.items():
            write(staging / name)
            with (staging / name).open("r+b") as file:
                os.fsync(file.fileno())  # a power cut must not take the old result and the new
        old = [folder / name for name in reversed(list(writers)) if os.path.lexists(folder / name)]
        own = list(filter(ours, old))
        if superseded is None:
            superseded = all(filecmp.cmp(path, staging / path.name, shallow=False) for path in own)
        if own and not superseded:
            copy.mkdir()
            kept = [copy]
            leaving = {path: copy / path.name for path in old}
        else:
            leaving = {path: _free_name(folder, f"{path.stem}.kept", path.suffix) for path in old if path not in own}
            kept = list(leaving.values())
            leaving = {path: leaving.get(path, staging / f"old-{path.name}") for path in old}
        for source, target in (leaving | {staging / name: folder / name for name in writers}).items():
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            copy.rmdir()
        raise
    shutil.rmtree(staging, ignore_errors=True)
    return kept


def _nearest_folder(folder: Path) -> Path:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"cannot write to {folder}: {existing} is not a folder")
    return existing


def _free_name(folder: Path, stem: str, suffix: str = "") -> Path:
    names = (folder / f"{stem}-{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
