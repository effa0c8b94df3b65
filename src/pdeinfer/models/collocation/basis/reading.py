"""Expressions at any points, for many coefficient vectors of one basis."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdeinfer.models.collocation.basis.design import Basis, Design, narrowed
from pdeinfer.models.collocation.basis.sites import Site, by_request, request_sites
from pdeinfer.posterior.model import Array, Request
from pdeinfer.problem.statement import Statement

_ENTRIES_AT_ONCE = 4_000_000  # points * basis functions


@dataclass(eq=False)
class Reader:
    """Remembers what it prepared for the last requests, since a sampler asks the same after every chunk."""

    statement: Statement
    last: tuple[Hashable, Any] = field(default=(None, None))

    def read[Prepared](
        self,
        requests: Sequence[Request],
        width: int,
        prepare: Callable[[tuple[Site, ...]], Prepared],
        evaluate: Callable[[Prepared], np.ndarray],
    ) -> list[np.ndarray]:
        most = max(_ENTRIES_AT_ONCE // width, 1)
        if len(requests) > 1 and sum(len(request.points) for request in requests) > 4 * most:
            return [self.read([request], width, prepare, evaluate)[0] for request in requests]
        if len(requests) == 1 and len(points := requests[0].points) > most:
            pieces = (
                requests[0]._replace(points=points[start : start + most]) for start in range(0, len(points), most)
            )
            return [np.hstack([self.read([piece], width, prepare, evaluate)[0] for piece in pieces])]
        key = tuple((request.expression, request.side, np.asarray(request.points).tobytes()) for request in requests)
        remembered, prepared = self.last
        if remembered != key:
            prepared = prepare(request_sites(self.statement, requests))
            self.last = key, prepared
        return by_request(evaluate(prepared), requests)

    def on_basis(
        self, basis: Basis, coefficients: np.ndarray, parameters: Mapping[str, Array], requests: Sequence[Request]
    ) -> list[np.ndarray]:
        reader, width = self, basis.size
        if any(len(request.points) * width > _ENTRIES_AT_ONCE for request in requests):
            reader = Reader(self.statement)  # what it prepares serves these coefficients only
            basis, coefficients = narrowed(basis, coefficients)
        return reader.read(
            requests, width, lambda sites: Design.of(basis, sites), lambda design: design(coefficients, parameters)
        )


@dataclass(frozen=True, eq=False)
class Host[Content]:
    """Carries what compiled code never reads through a pytree. All are equal, so none causes a new compilation."""

    content: Content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Host)

    def __hash__(self) -> int:
        return 0
