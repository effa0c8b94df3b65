"""Choosing and restoring the network model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pdeinfer.models.collocation.basis.design import Basis
from pdeinfer.models.collocation.basis.rescaled import Rescaling
from pdeinfer.models.collocation.basis.scales import Scales, guess
from pdeinfer.models.collocation.equations.fluxes import in_mixed_form
from pdeinfer.models.collocation.equations.reference import restored_equations
from pdeinfer.models.collocation.equations.solved import SolvedBasis
from pdeinfer.models.collocation.equations.solver import UpdatePolicy
from pdeinfer.models.collocation.kernel.choice import task_for
from pdeinfer.models.collocation.kernel.enrichment import EnrichedBasis, correction, enriched, restored_correction
from pdeinfer.models.collocation.layers.architecture import DEFAULT_HIDDEN, Architecture, Features
from pdeinfer.models.collocation.network.free import Network
from pdeinfer.models.collocation.network.solving import HELD, SolvingNetwork, corrected
from pdeinfer.models.collocation.network.stretch import RescaledNetwork, WeightStretch
from pdeinfer.models.collocation.network.trained import Trained
from pdeinfer.models.collocation.selection.resolution import Degrees, Family, Task
from pdeinfer.models.collocation.selection.update_policy import policy_for
from pdeinfer.posterior.likelihood.noise import Noise
from pdeinfer.problem.settings import ModelSettings
from pdeinfer.problem.statement import Statement
from pdeinfer.progress import Progress

_SOLVING_ENGINES = ("auto", "hmc", "nuts")  # the others cannot move hidden weights that have no gradient
_TUNING_WIDTH = 300  # a last layer so wide that the evidence depends little on the draw of the hidden weights


def build(
    statement: Statement,
    settings: ModelSettings,
    noise: Noise,
    seed: int,
    progress: Progress,
    stop: Callable[[], bool],
    engine: str = "auto",
) -> Network | RescaledNetwork | SolvingNetwork | SolvedBasis | Trained:
    """Return the network, the same whatever the seed. The `engine` decides only how it meets exact equations."""
    statement, hidden = in_mixed_form(statement), settings.hidden or DEFAULT_HIDDEN
    if statement.equations and engine not in _SOLVING_ENGINES:
        scales = None if settings.weights == "standard" else guess(statement, settings)
        untrained = Network.of(statement, Architecture.of(statement, hidden, scales))
        return untrained if engine == "dropout" else Trained.of(untrained, noise, progress, stop)
    task = task_for("network", statement, settings, noise, progress, stop)
    standard = Architecture.of(statement, hidden, None)  # also refuses a size past the limit at once
    tuning = None if settings.weights == "standard" else _family(task, (*hidden[:-1], _TUNING_WIDTH))
    if statement.equations:
        estimate, checks = task.resolved(_family(task, hidden), None if enriched(statement) == "everywhere" else tuning)
        model, basis = estimate.model, cast(EnrichedBasis, estimate.model.basis)
        architecture = standard if tuning is None else Architecture.of(statement, hidden, basis.correction.scales)
        policy, checks = policy_for(estimate, checks)
        network = SolvingNetwork(architecture, basis.correction, model.collocation, model.reference, policy, checks)
        if policy == UpdatePolicy.LINEARISED:  # which is never trusted
            return replace(network.with_hidden_held(), fit=estimate.latent)
        return network
    if tuning is None:
        return _free(statement, settings, standard)
    degrees = task.degrees(task.first_scales)
    scales = task.tuned(
        task.first_estimates(tuning(task.first_scales, degrees), degrees)[0], tuning, task.first_scales
    )[0]
    return _free(statement, settings, Architecture.of(statement, hidden, scales))


def restore(
    statement: Statement, settings: ModelSettings, state: Mapping[str, np.ndarray]
) -> Network | RescaledNetwork | SolvingNetwork | SolvedBasis | Trained:
    """Return the network whose `state` a result has stored."""
    statement = in_mixed_form(statement)
    architecture = Architecture.restore(statement, state)
    if "trained_point" in state:
        return Trained.restore(Network.of(statement, architecture), state)
    if (added := restored_correction(statement, state)) is None:  # as also after dropout, which solves nothing
        return _free(statement, settings, architecture)
    network = SolvingNetwork(architecture, added, *restored_equations(statement, state))
    return network.with_hidden_held() if HELD in state else network


def _free(statement: Statement, settings: ModelSettings, architecture: Architecture) -> Network | RescaledNetwork:
    network = Network.of(statement, architecture)
    if not settings.infer:
        return network
    return RescaledNetwork(network, Rescaling.of(statement, settings, WeightStretch.of(architecture)))


def _family(task: Task, hidden: Sequence[int]) -> Family:
    """The last layer's outputs for one draw of the hidden weights, with a correction where there are equations."""
    statement = task.statement

    def family(scales: Scales, degrees: Degrees) -> Basis:
        architecture = Architecture.of(statement, hidden, None if task.settings.weights == "standard" else scales)
        features = Features.typical(architecture)
        if not statement.equations:
            return features
        return corrected(features, correction(statement, task.first_scales, architecture.scales, degrees), task.square)

    return family
