"""A tanh network's derivatives in one forward sweep: each layer carries a value with all its needed derivatives."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from numpy.polynomial import Polynomial

from pdeinfer.posterior.model import Array

type Order = tuple[str, ...]  # the sorted axes of a derivative
type Jet = Mapping[Order, Array]  # derivatives that are zero are left out


def closure(orders: Iterable[Order]) -> tuple[Order, ...]:
    """With every lower derivative that the chain rule asks for."""
    lower = {part for order in orders for size in range(len(order) + 1) for part in itertools.combinations(order, size)}
    return tuple(sorted(lower | {()}, key=lambda order: (len(order), order)))


def through_tanh(jet: Jet, orders: Iterable[Order], xp: Any) -> dict[Order, Array]:
    """By the formula of Faa di Bruno."""
    value = xp.tanh(jet[()])
    slopes = {1: 1 - value * value}
    result: dict[Order, Array] = {(): value}
    for order in filter(None, orders):
        terms = []
        for blocks, count in _partitions(order).items():
            if all(block in jet for block in blocks):
                if len(blocks) not in slopes:
                    slopes[len(blocks)] = slopes[1] * _horner(_tanh_factor(len(blocks)), value)
                inner = math.prod((jet[block] for block in blocks[1:]), start=jet[blocks[0]])
                terms.append(slopes[len(blocks)] * (inner if count == 1 else count * inner))
        result[order] = sum(terms[1:], start=terms[0])
    return result


@cache
def _partitions(order: Order) -> Counter[tuple[Order, ...]]:
    return Counter(tuple(sorted(blocks)) for blocks in _set_partitions(order))


def _set_partitions(items: Order) -> Iterator[list[Order]]:
    if not items:
        yield []
        return
    for rest in _set_partitions(items[1:]):
        yield [items[:1], *rest]
        for index, block in enumerate(rest):
            yield [*rest[:index], items[:1] + block, *rest[index + 1 :]]


@cache
def _tanh_factor(order: int) -> tuple[float, ...]:
    """The polynomial in tanh which, times 1 - tanh^2, is the derivative of this order. Highest power first."""
    derivative = Polynomial([0.0, 1.0])
    for _ in range(order - 1):
        derivative = derivative.deriv() * Polynomial([1.0, 0.0, -1.0])
    return tuple(derivative.deriv().coef[::-1].tolist())


def _horner(coefficients: tuple[float, ...], value: Array) -> Array:
    result: Array = coefficients[0]
    for coefficient in coefficients[1:]:
        result = result * value + coefficient if coefficient else result * value
    return result
