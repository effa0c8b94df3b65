"""The compiled way through the stages of a nonlinear problem with a narrow band, for `LANES` draws at a time.

It takes plain Newton steps, and hands back a stage that needs damping or pivoting. Equations arrive as a `Tape`, so one
compilation serves every problem.
"""

import math

from pdeinfer.caches import jit
from pdeinfer.linalg.banded import factor_band, probe_band, solve_band
from pdeinfer.linalg.simd import LANES, load, store, zero_like
from pdeinfer.linalg.storage import TOLERANCE
from pdeinfer.models.elements.discretisation.esdirk import STAGES
from pdeinfer.models.elements.solvers.newton import SLOW, SMALLEST_SHARE

OPERATIONS = (
    *("add", "subtract", "multiply", "divide", "power", "exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "sign"),
    *("minimum", "maximum", "less", "less_equal", "greater", "greater_equal", "where"),
)
_ITERATIONS = 12
_compiled = jit(error_model="numpy", fastmath={"contract"})


@_compiled
def _scalar(code, a, b, c):  # type: ignore[no-untyped-def]
    """One of the `OPERATIONS` from "power" on."""
    if code < 8:
        return a**b if code == 4 else math.exp(a) if code == 5 else math.log(a) if code == 6 else math.sqrt(a)
    if code < 12:
        return math.sin(a) if code == 8 else math.cos(a) if code == 9 else math.tanh(a) if code == 10 else abs(a)
    if code < 15:
        return 1.0 * (a > 0) - (a < 0) if code == 12 else b if (b < a if code == 13 else b > a) else a
    if code < 19:
        return 1.0 * (a < b if code == 15 else a <= b if code == 16 else a > b if code == 17 else a >= b)
    return b if a else c


@_compiled
def _execute(cells, instructions, active):  # type: ignore[no-untyped-def]
    """An instruction is a code, a target and its length, and three operands, each a start and a stride."""
    for k in range(len(instructions)):
        code, target, length = instructions[k, 0], instructions[k, 1], instructions[k, 2]
        a, b, c = instructions[k, 3], instructions[k, 5], instructions[k, 7]
        for i in range(target, target + length):
            first, second = load(cells, 0, a, 0), load(cells, 0, b, 0)
            if code < 2:
                store(cells, 0, i, 0, first - (2.0 * code - 1.0) * second)
            elif code < 4:
                store(cells, 0, i, 0, first * second if code == 2 else first / second)
            else:
                for lane in range(active):
                    cells[0, i, lane] = _scalar(code, cells[0, a, lane], cells[0, b, lane], cells[0, c, lane])
            a, b, c = a + instructions[k, 4], b + instructions[k, 6], c + instructions[k, 8]


@_compiled
def _combine(cells, matrix, target, offset):  # type: ignore[no-untyped-def]
    """target[offset + i] = -(matrix @ cells)[i]"""
    starts, columns, weights = matrix
    for i in range(len(starts) - 1):
        total = zero_like(cells)
        for k in range(starts[i], starts[i + 1]):
            total -= weights[k] * load(cells, 0, columns[k], 0)
        store(target, 0, offset + i, 0, total)


@_compiled
def _step_sizes(cells, state, step, sums, sizes):  # type: ignore[no-untyped-def]
    """Take the step, and measure it relative to each field's size."""
    components = sums.shape[1]
    for field in range(components):
        squares, changes = zero_like(cells), zero_like(cells)
        for i in range(field, step.shape[1], components):
            change = load(step, 0, i, 0)
            value = load(cells, 0, state + i, 0) - change
            store(cells, 0, state + i, 0, value)
            squares, changes = squares + value * value, changes + change * change
        store(sums, 0, field, 0, squares + changes)
        store(sums, 1, field, 0, changes)
    for lane in range(LANES):
        floor, total = 0.0, 0.0
        for field in range(components):
            floor += SMALLEST_SHARE**2 * sums[0, field, lane]
        for field in range(components):
            total += sums[1, field, lane] / (sums[0, field, lane] + floor + 1e-300)
        sizes[1, lane] = sizes[0, lane]
        sizes[0, lane] = math.sqrt(total)


@_compiled
def march(trajectory, reached, inputs, staged, memory, tape, band, work, active, tolerance):  # type: ignore[no-untyped-def]
    """Take each block of lanes from the stage that it has `reached` to the end, or to a stage that is too hard.

    The first stage holds a guess. A lane that is NaN stays so.
    """
    (state, constants), interpolate, integrands, integrate, derivatives, assemble = tape
    cells, step, history, jacobian, sums, sizes = work
    first, _, half, _ = band
    dofs = len(first)
    window = memory.shape[2]
    varying = constants + inputs.shape[1]
    for block in range(0, len(reached) * LANES, LANES):
        for i in range(inputs.shape[1]):
            store(cells, 0, constants + i, 0, load(inputs, 0, i, block))
        resumed = reached[block // LANES]
        for s in range(resumed, len(trajectory)):
            for i in range(staged.shape[1]):
                store(cells, 0, varying + i, 0, load(staged, s, i, block))
            for i in range(dofs):
                past = zero_like(cells)
                guess = zero_like(cells) if s else load(trajectory, 0, i, block)
                for k in range(max(0, window - s), window):
                    earlier = load(trajectory, s - window + k, i, block)
                    past += memory[s, 0, k] * earlier
                    guess += memory[s, 1, k] * earlier
                store(history, 0, i, 0, past)
                store(cells, 0, state + i, 0, guess)
            stale = s % STAGES == 0 or s == resumed
            refreshed = False
            lost = False
            waiting = False
            for iteration in range(_ITERATIONS):
                shift = load(cells, 0, varying, 0)  # negated
                for i in range(dofs):
                    rate = load(history, 0, i, 0) - shift * load(cells, 0, state + i, 0)
                    store(cells, 0, state + dofs + i, 0, rate)
                _combine(cells, interpolate, cells, state + 2 * dofs)
                if stale:
                    _execute(cells, derivatives, active)
                    _combine(cells, assemble, cells, 0)
                    if factor_band(cells, 0, 0, band, jacobian):
                        store(jacobian, 1, 0, 0, 0.0)
                    else:
                        _combine(cells, assemble, jacobian, 0)
                        probe_band(cells, 0, 0, band, jacobian)
                refreshed = refreshed or stale
                stale = False
                waiting = False
                _execute(cells, integrands, active)
                _combine(cells, integrate, step, 0)
                solve_band(step, 0, 0, cells, 0, 0, band, 2 * half, 1)
                _step_sizes(cells, state, step, sums, sizes)
                for lane in range(active):
                    size = sizes[0, lane]
                    ratio = sizes[0, lane] / sizes[1, lane] if iteration else 0.25
                    stable = jacobian[1, 0, lane] <= TOLERANCE**2  # else a small step proves nothing
                    converged = stable and (size * min(4 * ratio, 1.0) <= tolerance or not size)
                    if converged or math.isnan(history[0, 0, lane]):
                        continue
                    lost = lost or not (stable and size < 9 and ratio < (1.0 if refreshed else 1e3))
                    waiting = True
                    stale = stale or (iteration > 0 and ratio > SLOW)
                if lost or not waiting:
                    break
            if waiting:
                break
            for i in range(dofs):
                store(trajectory, s, i, block, load(cells, 0, state + i, 0))
            reached[block // LANES] = s + 1
