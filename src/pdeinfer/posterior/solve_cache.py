"""The results of costly solves, by what was asked. A run that is replayed on them solves nothing twice."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

EXAMPLE = "example"  # the key of a latent vector and its predictions, by which to tell that a solver is the same


def digest(*parts: str | np.ndarray) -> str:
    """The SHA-256 of texts and arrays, in hexadecimal."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part.tobytes()).digest())
    return total.hexdigest()


@dataclass
class SolveCache:
    """Arrays by the digest of what was asked. It takes no more once its `room`, in bytes, is used up."""

    entries: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    room: float = math.inf
    on_added: Callable[[str, np.ndarray], None] | None = None
    _next_example: int = 0

    def has(self, *question: str | np.ndarray) -> bool:
        return digest(*question) in self.entries

    def once(self, compute: Callable[[], np.ndarray], *question: str | np.ndarray) -> np.ndarray:
        """The answer to `question`, which is computed unless it is here."""
        if (value := self.entries.get(key := digest(*question))) is None:
            self.add(key, value := compute())
        return value

    def add(self, key: str, value: np.ndarray) -> None:
        """Keep `value`, if there is room."""
        if self.room > 0:
            self.entries[key] = value
            self.room -= value.nbytes + 300  # for the key and the array's header
            if self.on_added is not None:
                self.on_added(key, value)

    def offer_example(self, latent: np.ndarray, predicted: np.ndarray) -> None:
        """Take a new example whenever the entries have doubled, so that it comes from late in the run."""
        if len(self.entries) >= self._next_example and np.isfinite(predicted).all():
            self._next_example = 2 * len(self.entries)
            self.add(EXAMPLE, np.append(latent, predicted))
