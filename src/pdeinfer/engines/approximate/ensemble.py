"""One ensemble of `eki`: members scattered about a mean, what they predict, and their Kalman update."""

from dataclasses import replace

import numpy as np

from pdeinfer.errors import InferenceError
from pdeinfer.posterior.gaussian.affine import Affine
from pdeinfer.posterior.gaussian.curvature import DenseJacobian
from pdeinfer.posterior.gaussian.gauss_newton import Local
from pdeinfer.posterior.gaussian.marginal_noise import NoiseFit
from pdeinfer.posterior.posterior import Posterior


class Ensemble:
    """Members at `mean + shrink * scatter`. Those whose solve fails are left out.

    `linear` is the posterior of the linear model that their predictions give. Its latents are the true ones where the
    members span them all, and otherwise the weights of the members.
    """

    def __init__(self, posterior: Posterior, mean: np.ndarray, scatter: np.ndarray, shrink: float) -> None:
        predictions = posterior.model.observe(np.vstack([mean, (1 - shrink) * mean, mean + shrink * scatter]))
        changes = (predictions[2:] - predictions[0]) / shrink
        solved = np.isfinite(changes).all(axis=1)
        if solved.sum() < 2:
            where = posterior.describe(np.append(mean, np.zeros(posterior.noise.size)))
            raise InferenceError(f"the {posterior.model.traits.name} model fails for the whole ensemble, near {where}")
        self.mean, self.predicted = mean, predictions[0]
        self.scatter: np.ndarray = scatter if solved.all() else scatter[solved]
        self.changes: np.ndarray = changes[solved]
        self.spans_all = len(self.scatter) > 1.5 * len(mean)
        if self.spans_all:
            self.derivatives = np.linalg.solve(self.scatter.T @ self.scatter, self.scatter.T @ self.changes)
            self.towards_prior = -mean @ self.derivatives
        else:
            self.derivatives = self.changes / np.sqrt(len(self.changes))
            self.towards_prior = np.nan_to_num(predictions[1] - predictions[0]) / shrink
        origin = self.predicted + self.towards_prior
        self.linear = replace(posterior, model=Affine(posterior.model, origin, self.derivatives.T))

    def noise_fit(self) -> NoiseFit:
        """Return the noise latents' marginal posterior under the linear model."""
        return NoiseFit(Local(self.linear, np.zeros(len(self.derivatives))), np.zeros(self.linear.size), integrate=True)

    def whiten(self, vectors: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Apply the noise's whitening at the mean's predictions."""
        return np.asarray(self.linear.noise.whiten(vectors, self.predicted, noise))

    def jacobian(self, noise: np.ndarray) -> DenseJacobian:
        """Return the linear model's whitened Jacobian."""
        return DenseJacobian(self.whiten(self.derivatives, noise).T)

    def moves(self, weights: np.ndarray) -> np.ndarray:
        """Map latents of `linear` to the true ones."""
        return weights if self.spans_all else weights @ self.scatter / np.sqrt(len(self.scatter))

    def updated(self, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The members at their full spread, each after a Kalman update with its own perturbed observations."""
        jacobian = self.jacobian(noise)
        values, vectors = jacobian.spectrum()
        innovations = rng.standard_normal(self.changes.shape) - self.whiten(self.changes, noise)
        spread = self.scatter + innovations @ (jacobian.matrix @ vectors.T / (1 + values)) @ self.moves(vectors)
        members = self.mean + spread - spread.mean(axis=0)
        if not len(noise):
            return members
        root = self.noise_fit().root_precision(noise)[0]
        return np.hstack([members, noise + np.linalg.solve(root, rng.standard_normal((len(noise), len(members)))).T])
