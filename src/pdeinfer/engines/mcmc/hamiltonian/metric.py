"""A metric and a trajectory length for a posterior that its Laplace approximation describes badly.

The mean of the Gauss-Newton Hessian over draws is as stiff as the posterior is anywhere, so one step size serves
throughout. In that metric a few directions are far wider than 1, and trajectories are made long enough to cross them.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from pdeinfer.engines.approximate.importance import weigh
from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.mcmc.hamiltonian.sampler import Hamiltonian
from pdeinfer.engines.mcmc.step_size import gains
from pdeinfer.posterior.gaussian.gauss_newton import Local, affords_jacobian
from pdeinfer.posterior.gaussian.low_rank import Gaussian
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.posterior import Posterior

_MOST_LATENTS = 400
_ROUNDS = (20, 20, 40)  # draws a chain
_HESSIANS = 64


def needs_learning(posterior: Posterior, found: Mixture, run: Run, *, failed: bool) -> bool:
    """Return whether the Laplace approximation is a poor metric, and a better one is affordable.

    It is if it has `failed` as a proposal: a few of its draws may weigh evenly, and still miss a whole arm.
    """
    mode = found.gaussians[0].mean
    affordable = posterior.size <= _MOST_LATENTS and affords_jacobian(posterior, posterior.linearize(mode), 100)
    return affordable and (failed or weigh(posterior, found.defensive(), run, count=256).efficiency < 0.05)


def learned(sampler: Hamiltonian, starts: np.ndarray, run: Run) -> tuple[Hamiltonian, np.ndarray]:
    """Return the sampler and its chains' last points, after rounds of warm-up that each adapt the metric."""
    sampler = replace(sampler, longest_chunk=50)
    for turn, count in enumerate(_ROUNDS if sampler.posterior.potential is None else (50, 50, 100, 100, 200)):
        paths, steps = [], []
        for number, start in enumerate(starts):
            rng, path = run.rng(40, turn, number), []
            chain = sampler.started(start, rng)
            for done in range(0, count, sampler.chunk):
                if run.out_of_time:
                    return sampler, starts
                run.progress("learning the metric", None)
                chain, latents, _ = sampler.moved(chain, rng, gains(done, sampler.chunk))
                path.append(latents)
            paths.append(np.vstack(path)[count // 4 :])
            steps.append(chain.log_step)
        draws, starts = np.vstack(paths), np.array([path[-1] for path in paths])
        metric = _mean_curvature(sampler.posterior, draws)
        # Chains that sit in different modes are joined by jumps, not by long trajectories.
        centred = draws if sampler.modes is None else np.vstack([path - path.mean(axis=0) for path in paths])
        white = metric.whiten(centred)
        widest = np.linalg.norm(white - white.mean(axis=0), 2) / (np.sqrt(len(draws)) + np.sqrt(draws.shape[1]))
        tuning = sampler.tuning._replace(duration=np.pi / 2 * max(widest, 1.0), jitter=0.8, target_acceptance=0.85)
        sampler = replace(sampler, metric=metric, tuning=tuning, first_step=float(np.exp(np.median(steps))))
    return replace(sampler, warmup=sampler.warmup // 2), starts


def _mean_curvature(posterior: Posterior, draws: np.ndarray) -> Gaussian:
    hessians = []
    for latent in draws[:: -(-len(draws) // _HESSIANS)]:
        coefficients, noise = posterior.split(latent)
        jacobian = Local(posterior, coefficients).dense(noise).matrix
        hessians.append(jacobian.T @ jacobian)
    noise_precision = 1 / np.maximum(posterior.split(draws)[1].var(axis=0), 1e-6)
    values, vectors = np.linalg.eigh(linalg.block_diag(np.mean(hessians, axis=0), np.diag(noise_precision - 1)))
    return Gaussian(draws.mean(axis=0), vectors.T, np.maximum(values, 0.0))
