"""The scalar unknowns as a function of their standard normal latents."""

from collections.abc import Mapping

import numpy as np
from jax.tree import static

from pdeinfer.posterior.model import Array
from pdeinfer.posterior.prior.transforms import Transform, namespace
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.statement import Statement


class Unknowns(PyTree):
    transforms: tuple[Transform, ...]
    mixing: Array  # scores = mixing @ latents; None unless there is a joint prior
    names: tuple[str, ...] = static()

    @staticmethod
    def of(statement: Statement) -> "Unknowns":
        unknowns = statement.unknowns
        names = tuple(unknown.name for unknown in unknowns)
        mixing = None
        if any(unknown.prior.mixing for unknown in unknowns):
            rows = [unknown.prior.mixing or {unknown.name: 1.0} for unknown in unknowns]
            mixing = np.array([[row.get(name, 0.0) for name in names] for row in rows])
        return Unknowns(tuple(Transform.of(unknown.prior) for unknown in unknowns), mixing, names)

    @property
    def size(self) -> int:
        return len(self.names)

    def values(self, latents: Array) -> dict[str, Array]:
        """(..., size) -> each unknown (...), in its own unit and in the precision of `latents`."""
        scores = latents
        if self.mixing is not None:
            scores = latents[..., : self.size] @ namespace(self, latents).asarray(self.mixing, latents.dtype).T
        return {name: self.transforms[index](scores[..., index]) for index, name in enumerate(self.names)}

    def latent(self, values: Mapping[str, Array]) -> np.ndarray:
        """The inverse of `values`; not finite for a value that its prior rules out."""
        if not self.names:
            return np.zeros(0)
        scores = [transform.inverse(values[name]) for name, transform in zip(self.names, self.transforms, strict=True)]
        stacked = np.stack(np.broadcast_arrays(*scores), axis=-1)
        return stacked if self.mixing is None else stacked @ np.linalg.inv(self.mixing).T
