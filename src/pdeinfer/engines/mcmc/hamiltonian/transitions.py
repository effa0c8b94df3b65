"""The moves of hmc and nuts. Their random numbers come from NumPy, which is faster at it on a CPU.

The same hmc runs compiled on JAX's arrays, and step by step on NumPy's for a model that JAX cannot trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdeinfer.engines.mcmc.hamiltonian.collapsed import Collapsed
from pdeinfer.engines.mcmc.hamiltonian.host_callback import Tally
from pdeinfer.posterior.model import Array
from pdeinfer.posterior.posterior import Potential

type Target = Potential | Collapsed | Tally
type Moved = tuple[Chain, tuple[Array, dict[str, Array]]]  # with the latents and stats on the way

UNIFORMS = 3  # a transition
_BREAKDOWN, _DIVERGENCE = 2.0, 1000.0  # in energy
_SHORTER = 0.25
_DRIFT = 0.06  # of the acceptance variable in one transition, where the momentum persists


class Frame(NamedTuple):
    """The chain moves in coordinates `white`, and latent = mean + white + (white V' * stretch) V."""

    mean: Array
    vectors: Array
    stretch: Array

    def root(self, white: Array) -> Array:
        return white + (self.vectors @ white * self.stretch) @ self.vectors if len(self.stretch) else white


class Tuning(NamedTuple):
    pace: Array  # each coordinate's share of the step: the mass to the power -1/2
    share: Array  # each coordinate moves for at most this share of the duration
    duration: Array  # of a trajectory, unless that takes fewer than `fewest_steps` or more than `most_steps`
    fewest_steps: Array
    most_steps: Array
    memory: Array  # the time over which each coordinate's momentum persists; 0 draws it anew for each trajectory
    jitter: Array  # the share by which a step may fall short
    acceptance: Array  # that warm-up aims for
    adapts: Array  # false if the step is fixed


class Chain(NamedTuple):
    white: Array
    momentum: Array
    misfit: Array  # NaN once another move has changed `white`
    gradient: Array
    threshold: Array  # uniform on (-1, 1); moved slowly, it bunches the rejections that reverse the momentum
    log_step: Array


class _Search(NamedTuple):
    stage: Array
    further: Array
    start: Chain
    end: Chain
    changes: Array  # of the energy, in each stage


@partial(jax.jit, static_argnums=0)
def compiled_transitions(
    max_depth: int | None, potential: Potential | Collapsed, frame: Frame, tuning: Tuning, chain: Chain, *rows: Array
) -> Moved:
    """One transition for each row of the normals, uniforms and gains: of nuts with a `max_depth`, else of hmc.

    The gains are the rates of adaptation, which are 0 after warm-up.
    """
    return jax.lax.scan(partial(_transition, max_depth, potential, frame, tuning), chain, rows)


def host_transitions(tally: Tally, frame: Frame, tuning: Tuning, chain: Chain, *rows: np.ndarray) -> Moved:
    """Of hmc. A callback from compiled code would cost as much as a small solve."""
    made = []
    with np.errstate(all="ignore"):
        for row in zip(*rows, strict=True):
            chain, draw = _transition(None, tally, frame, tuning, chain, row)
            made.append(draw)
    return chain, jax.tree.map(lambda *each: np.array(each), *made)


def _transition(
    max_depth: int | None, potential: Target, frame: Frame, tuning: Tuning, chain: Chain, row: tuple[Array, ...]
) -> Moved:
    (normal, uniform, gain), xp = row, _namespace(potential)
    if max_depth is None:
        chain, stats = _hmc(potential, frame, tuning, chain, normal, uniform)
        # No step gets past the edge of where a model can be solved, so such rejections must not shrink it to nothing.
        gain = xp.where(stats["diverging"], 0.1 * gain, gain)
    else:
        assert not isinstance(potential, Tally)
        chain, stats = _nuts(potential, frame, tuning, chain, uniform, max_depth)
    tuned = xp.minimum(chain.log_step + gain * (stats["acceptance_rate"] - tuning.acceptance), 0.6)
    chain = chain._replace(log_step=xp.where(tuning.adapts, tuned, chain.log_step))
    position = frame.mean + frame.root(chain.white)
    return chain, (potential.latent(position) if isinstance(potential, Collapsed) else position, stats)


def _namespace(potential: Target) -> Any:
    return np if isinstance(potential, Tally) else jnp


def _while[State](xp: Any, goes_on: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
    if xp is jnp:
        return jax.lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def _hmc(
    potential: Target, frame: Frame, tuning: Tuning, chain: Chain, normal: Array, uniform: Array
) -> tuple[Chain, dict[str, Array]]:
    """Generalised HMC (Horowitz 1991) with the non-reversible acceptance variable of Neal (2020).

    A trajectory that breaks down is tried again with a shorter step, as stiffness varies over a posterior. That move
    is its own inverse, and so valid, if the long step also breaks down on the way back from where it ends.
    """
    xp = _namespace(potential)
    longest = xp.exp(chain.log_step)
    duration = tuning.duration * (1 + tuning.jitter * (uniform[1] - 0.5))
    steps = xp.clip(xp.ceil(duration / longest), tuning.fewest_steps, tuning.most_steps).astype(xp.int32)
    fitted = (steps < tuning.most_steps) & tuning.adapts
    step = xp.where(fitted, duration / steps, longest * (1 - tuning.jitter * uniform[0]))
    kept = xp.exp(-steps * step / tuning.memory)
    drift = xp.where(tuning.memory.max() > 0, _DRIFT, 2 * uniform[2])
    momentum, threshold = kept * chain.momentum + xp.sqrt(1 - kept**2) * normal, (chain.threshold + 1 + drift) % 2 - 1
    chain, allowed = chain._replace(momentum=momentum, threshold=threshold), -xp.log(xp.abs(threshold))

    def broke(change: Array, room: Array) -> Array:
        return (change > room) & (change > _BREAKDOWN) & tuning.adapts

    def attempt(search: _Search) -> _Search:
        """Stage 0 is the long step, stage 1 the short one, and stage 2 the long step back from its end."""
        stage = search.stage
        origin = _where(xp, stage == 2, _reversed(search.end), search.start)
        angles = xp.minimum(xp.where(stage == 1, _SHORTER, 1) * step * tuning.pace, tuning.share * duration / steps)
        origin, end = _trajectory(potential, frame, origin, angles, steps)
        change = _energy_change(xp, frame, origin, end)
        further = xp.where(stage == 0, broke(change, allowed), (stage == 1) & (change < allowed))
        start, end = _where(xp, stage == 0, origin, search.start), _where(xp, stage == 2, search.end, end)
        return _Search(stage + 1, further, start, end, xp.where(xp.arange(3) == stage, change, search.changes))

    first = _Search(xp.int32(0), xp.bool_(True), chain, chain, xp.zeros(3, step.dtype))
    stages, _, start, end, changes = _while(xp, lambda search: search.further, attempt, first)
    change = xp.where(stages == 1, changes[0], changes[1])
    accepted = (change < allowed) & ((stages == 1) | broke(changes[2], allowed - change))
    stats = {
        "acceptance_rate": xp.minimum(xp.exp(-changes[0]), 1),
        "diverging": change > _DIVERGENCE,
        "n_steps": stages * steps,
        "step_size": step,
    }
    return _where(xp, accepted, end._replace(threshold=threshold * xp.exp(change)), _reversed(start)), stats


def _energy_change(xp: Any, frame: Frame, start: Chain, end: Chain) -> Array:
    """Squares are differenced term by term, as their sums are too large for single precision."""
    before, after = (xp.stack([frame.mean + frame.root(state.white), state.momentum]) for state in (start, end))
    change = end.misfit - start.misfit + xp.sum((after - before) * (after + before)) / 2
    return xp.where(xp.isfinite(change), change, xp.inf)


def _reversed(chain: Chain) -> Chain:
    return chain._replace(momentum=-chain.momentum)


def _where(xp: Any, condition: Array, one: Chain, other: Chain) -> Chain:
    return Chain(*map(partial(xp.where, condition), one, other))


def _trajectory(potential: Target, frame: Frame, chain: Chain, step: Array, steps: Array) -> tuple[Chain, Chain]:
    """Leapfrog, with kicks of tan(step / 2) and drifts of sin(step), which is exact for a standard normal.

    Round 0 moves nothing and renews a stale gradient, so that the model is compiled once.
    """
    xp = _namespace(potential)
    angle = xp.minimum(step, 2.0)
    misfit_and_slope = potential if isinstance(potential, Tally) else jax.value_and_grad(potential.misfit)
    kick, drift = xp.tan(angle / 2), xp.sin(angle)

    def leap(carry: tuple[Array, Chain, Chain]) -> tuple[Array, Chain, Chain]:
        index, start, state = carry
        momentum = xp.where(index > 0, state.momentum - kick * state.gradient, state.momentum)
        white = xp.where(index > 0, state.white + drift * momentum, state.white)
        latent = frame.mean + frame.root(white)
        misfit, slope = misfit_and_slope(latent)
        gradient = frame.root(slope + latent)
        momentum = xp.where(index > 0, momentum - kick * gradient, momentum)
        start = start._replace(misfit=xp.where(index > 0, start.misfit, misfit))
        start = start._replace(gradient=xp.where(index > 0, start.gradient, gradient))
        return index + 1, start, state._replace(white=white, momentum=momentum, misfit=misfit, gradient=gradient)

    first = xp.where(xp.isnan(chain.misfit), 0, 1)
    return _while(xp, lambda carry: carry[0] <= steps, leap, (first, chain, chain))[1:]


def _nuts(
    potential: Potential | Collapsed, frame: Frame, tuning: Tuning, chain: Chain, uniform: Array, max_depth: int
) -> tuple[Chain, dict[str, Array]]:
    from blackjax.mcmc import hmc, nuts

    def log_density(white: Array) -> Array:
        return -potential(frame.mean + frame.root(white)).astype(float)  # BlackJAX sums its weights as doubles

    def stale() -> hmc.HMCState:
        return hmc.init(chain.white, log_density)

    state = jax.lax.cond(
        jnp.isnan(chain.misfit), stale, lambda: hmc.HMCState(chain.white, -chain.misfit.astype(float), -chain.gradient)
    )
    key = jax.random.wrap_key_data((uniform[:2] * 2**24).astype(jnp.uint32), impl="threefry2x32")
    step = jnp.exp(chain.log_step)
    pace = jnp.minimum(tuning.pace, tuning.share * tuning.duration / jnp.minimum(tuning.most_steps, 8) / step)
    pace = jnp.where(tuning.memory.max() > 0, pace, tuning.pace)
    state, info = nuts.build_kernel()(key, state, log_density, step, pace**2, max_depth)
    stats = {
        "acceptance_rate": jnp.nan_to_num(info.acceptance_rate).astype(step.dtype),
        "diverging": info.is_divergent,
        "n_steps": info.num_integration_steps,
        "step_size": step,
    }
    # Here `misfit` holds the whole potential.
    misfit = -state.logdensity.astype(step.dtype)
    return chain._replace(white=state.position, misfit=misfit, gradient=-state.logdensity_grad), stats
