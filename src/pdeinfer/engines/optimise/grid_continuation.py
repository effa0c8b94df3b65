"""The search for a large model's mode, which starts from the mode on the next coarser mesh, and that on the next."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.optimise.modes import first_mode
from pdeinfer.posterior.gaussian.bfgs import InverseHessian
from pdeinfer.posterior.gaussian.low_rank import laplace
from pdeinfer.posterior.gaussian.mode import Method
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.posterior.refinement import Refinable
from pdeinfer.problem.settings import EngineSettings


class Descent(TypedDict, total=False):
    """Arguments of `find_mode`."""

    start: np.ndarray
    method: Method
    inverse_hessian: InverseHessian
    centre: np.ndarray


def from_coarser(posterior: Posterior, settings: EngineSettings, run: Run) -> Descent:
    """Return how the search goes on from the coarser meshes, if there are any.

    For BFGS, only the coarsest mesh forms Jacobians. The finer ones update its Hessian, at one adjoint solve a step.
    """
    if not isinstance(posterior.model, Refinable) or (coarser := posterior.model.coarser()) is None:
        return {}
    coarse = replace(posterior, model=coarser)
    stated = "optimiser" in settings.model_fields_set
    by_bfgs = settings.optimiser == "bfgs" if stated else posterior.model.traits.dear_tangents
    how = from_coarser(coarse, settings, run) or (Descent(method="gauss-newton") if by_bfgs else Descent())
    mode = first_mode(coarse, settings, run, rough=True, **how)
    if not by_bfgs:
        return {"start": mode.latent}
    if mode.inverse_hessian:
        return how | {"start": mode.latent, "inverse_hessian": mode.inverse_hessian}
    # Gauss-Newton fits the noise with the other unknowns integrated out. Their volume is nearly linear in the noise's
    # latents, so it acts as a shift of that prior, without which BFGS would find the narrow joint mode.
    slopes = coarse.misfit_and_slopes(mode.local.linear.value, noise := coarse.split(mode.latent)[1])[2]
    gaussian = laplace(coarse, mode)
    return {
        "start": mode.latent,
        "method": "bfgs",
        "inverse_hessian": InverseHessian([], gaussian.vectors, gaussian.values),
        "centre": np.append(np.zeros(coarser.size), slopes + noise),
    }
