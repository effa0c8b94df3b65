"""The state of a long run on disk: plain arrays in one .npz file, which is replaced whole or not at all."""

import os
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pdeinfer import ranks
from pdeinfer.posterior.journal import digest

FORMAT = 1
PATIENCE = 20  # writing may take a twentieth of the run


@dataclass
class Checkpoint:
    """A state is given back only for the same `identity` (problem, data, settings, release) and the same `key`, by
    which an engine says what it had set up. So resuming cannot change a result."""

    path: Path
    identity: str = ""
    every: float = 30.0  # seconds
    _written: float = field(default_factory=time.monotonic)
    _took: float = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() - self._written >= max(self.every, PATIENCE * self._took)

    def save(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        if not ranks.is_first():
            return
        started, partial = time.monotonic(), self.path.with_name(f"{self.path.name}.partial")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                np.savez(file, allow_pickle=False, **{"stamp": np.array(self._stamp(key)), **arrays})
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
            self._written = time.monotonic()
            self._took = self._written - started

    def load(self, key: str) -> dict[str, np.ndarray] | None:
        """None if there is no file, or it is damaged, or it belongs to another run."""
        try:
            with self.path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                if str(file["stamp"]) == self._stamp(key):
                    return {name: file[name] for name in file if name != "stamp"}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            pass
        return None

    def _stamp(self, key: str) -> str:
        return f"pdeinfer checkpoint {FORMAT} {digest(self.identity, key)}"
