"""The noise model of all fitted rows, with its unknown parameters as a block of standard normal latents."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.tree import static

from pdeinfer.errors import InputError
from pdeinfer.posterior.likelihood.families import HALF_LOG_TAU, Independent, Values, likelihood_of
from pdeinfer.posterior.model import Array
from pdeinfer.posterior.prior.transforms import Transform, namespace
from pdeinfer.posterior.pytree import PyTree
from pdeinfer.problem.noise import noise_unknowns, parameters_of
from pdeinfer.problem.statement import Distribution, Statement, Table

type Links = tuple[tuple[str, int], ...]  # a parameter's name in `Errors`, and the latent that gives its value


class _Block(PyTree):
    """One table."""

    likelihood: Independent
    known: dict[str, Array]
    inferred: Links = static()
    start: int = static()
    stop: int = static()


class Noise(PyTree):
    """Each method takes one vector of noise latents. NumPy's arrays give NumPy's, with no compilation."""

    observed: Array
    blocks: tuple[_Block, ...]
    transforms: tuple[Transform, ...]
    # Where every sd is known: their inverses, and the constant part of the misfit. This is the samplers' hot loop.
    weights: Array
    constant: Array
    names: tuple[str, ...] = static()
    units: tuple[str | None, ...] = static()
    links: tuple[tuple[str, Links], ...] = static()  # by table, fitted or held out

    @staticmethod
    def of(statement: Statement) -> "Noise":
        unknowns, links = noise_unknowns(statement)
        return Noise(
            np.zeros(0),
            (),
            tuple(Transform.of(unknown.prior) for unknown in unknowns),
            None,
            None,
            tuple(unknown.name for unknown in unknowns),
            tuple(unknown.unit for unknown in unknowns),
            tuple((table, tuple(own.items())) for table, own in links.items()),
        ).on(statement.tables)

    def on(self, tables: Sequence[Table]) -> "Noise":
        """The same latents and priors, over other rows of the same tables."""
        links, blocks, start = dict(self.links), [], 0
        for table in tables:
            parameters = parameters_of(table)
            known = {
                name: np.asarray(each, float) for name, each in parameters.items() if not isinstance(each, Distribution)
            }
            inferred = tuple(link for link in links.get(table.name, ()) if link[0] not in known)
            if len(known) + len(inferred) < len(parameters):
                raise InputError(f"the noise of the table {table.name} is not among this problem's unknowns")
            blocks.append(_Block(likelihood_of(table), known, inferred, start, start := start + len(table.value)))
        weights = constant = None
        if all(type(b.likelihood) is Independent and not b.inferred and b.known.keys() == {"sd"} for b in blocks):
            sd = np.concatenate([np.zeros(0), *(np.broadcast_to(b.known["sd"], b.stop - b.start) for b in blocks)])
            blocks, weights, constant = [], 1 / sd, np.asarray(np.sum(np.log(sd) + HALF_LOG_TAU))
        observed = np.concatenate([np.zeros(0), *(table.value for table in tables)])
        return Noise(observed, tuple(blocks), self.transforms, weights, constant, self.names, self.units, self.links)

    def with_model_error_times(self, factors: np.ndarray) -> "Noise":
        """`factors` has one entry for each row, and is constant along a series."""
        blocks = (replace(b, known=b.known | {"stretch": factors[b.start : b.stop]}) for b in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def with_observed(self, observed: Array) -> "Noise":
        """Other measurements under the same priors."""
        return replace(self, observed=observed)

    @property
    def size(self) -> int:
        return len(self.names)

    def values(self, latents: Array) -> dict[str, Array]:
        """(..., size) -> each parameter (...), in its own unit."""
        return {name: self.transforms[index](latents[..., index]) for index, name in enumerate(self.names)}

    def _parts(self, predicted: Array, latent: Array, xp: Any) -> Iterator[tuple[Independent, Values, Array, slice]]:
        for block in self.blocks:
            values = block.known | {name: self.transforms[index](latent[index]) for name, index in block.inferred}
            rows = slice(block.start, block.stop)
            cast = {name: xp.asarray(value, predicted.dtype) for name, value in values.items()}
            yield block.likelihood, cast, xp.asarray(predicted)[..., rows], rows

    def misfit(self, predicted: Array, latent: Array) -> Array:
        """The negative log likelihood, in the precision of `predicted`."""
        xp = namespace(self, predicted, latent)
        observed = xp.asarray(self.observed, predicted.dtype)
        if self.weights is not None:
            white = (predicted - observed) * xp.asarray(self.weights, predicted.dtype)
            return white @ white / 2 + xp.asarray(self.constant, predicted.dtype)
        parts = self._parts(predicted, latent, xp)
        return sum(likelihood.misfit(values, own, observed[rows], xp) for likelihood, values, own, rows in parts)

    def whiten(self, vectors: Array, predicted: Array, latent: Array) -> Array:
        """W v for each v in (..., rows), where W'W is the Gauss-Newton metric: the inverse covariance, if normal."""
        return self._apply("whiten", vectors, predicted, latent)

    def whiten_transposed(self, vectors: Array, predicted: Array, latent: Array) -> Array:
        return self._apply("whiten_transposed", vectors, predicted, latent)

    def _apply(self, method: str, vectors: Array, predicted: Array, latent: Array) -> Array:
        xp = namespace(self, vectors, predicted, latent)
        if self.weights is not None:
            return vectors * xp.asarray(self.weights, predicted.dtype)
        parts = self._parts(predicted, latent, xp)
        pieces = [getattr(each, method)(values, own, vectors[..., rows], xp) for each, values, own, rows in parts]
        return _joined(pieces, xp).astype(xp.result_type(vectors, predicted), copy=False)

    def sd(self, predicted: Array, latent: Array) -> Array:
        """Of each row's whole error."""
        xp = namespace(self, predicted, latent)
        if self.weights is not None:
            return xp.asarray(1 / self.weights, predicted.dtype)
        return _joined([each.sd(values, own, xp) for each, values, own, _ in self._parts(predicted, latent, xp)], xp)

    def simulate(self, rng: np.random.Generator, predicted: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Measurements that could have been made, for each of `predicted` (..., rows)."""
        if self.weights is not None:
            return predicted + rng.standard_normal(predicted.shape) / self.weights
        return _joined(
            [each.simulate(values, own, rng) for each, values, own, _ in self._parts(predicted, latent, np)], np
        )


def _joined(pieces: list[Array], xp: Any) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    shape = np.broadcast_shapes(*(piece.shape[:-1] for piece in pieces))
    return xp.concatenate([xp.broadcast_to(piece, shape + piece.shape[-1:]) for piece in pieces], axis=-1)
