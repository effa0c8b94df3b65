"""The fit about which a collocation solver is built, and how it is stored with a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pdeinfer.models.collocation.basis.scales import Scales
from pdeinfer.models.collocation.basis.sites import Jets, Site
from pdeinfer.models.collocation.equations.points import Collocation
from pdeinfer.models.collocation.equations.solver import UpdatePolicy
from pdeinfer.problem.statement import Statement
from pdeinfer.symbolic.expression import Field


@dataclass(frozen=True, eq=False)
class Reference:
    """Where the equations and the observed expressions are linearised: the fields at their sites, and the unknowns."""

    equations: Sequence[Jets]
    data: Sequence[Jets]
    unknowns: np.ndarray

    def towards(self, other: "Reference", share: float) -> "Reference":
        """Return the point that lies this `share` of the way to `other`."""

        def blend(ours: Sequence[Jets], theirs: Sequence[Jets]) -> list[Jets]:
            pairs = zip(ours, theirs, strict=True)
            return [{field: own[field] + share * (new[field] - own[field]) for field in own} for own, new in pairs]

        unknowns = self.unknowns + share * (other.unknowns - self.unknowns)
        return Reference(blend(self.equations, other.equations), blend(self.data, other.data), unknowns)


def equations_state(collocation: Collocation, reference: Reference, policy: UpdatePolicy) -> dict[str, np.ndarray]:
    """Return what a result stores, with the points, so that it does not depend on how a later release places them."""
    state = {
        "degrees": np.array(collocation.degrees),
        "tolerance": np.array(collocation.tolerance),
        "size_unknowns": collocation.unknowns,
        "reference_unknowns": reference.unknowns,
        "square": np.array(int(collocation.square)),
        "moving": np.array(int(policy)),
    }
    for index, site in enumerate(collocation.sites):
        state |= {f"points_{index}": site.points, f"weights_{index}": site.weights}
    for kind, jets in (("equations", reference.equations), ("data", reference.data)):
        state |= {_key(kind, index, field): at[field] for index, at in enumerate(jets) for field in at}
    return state | collocation.scales.state("size_")


def restored_equations(
    statement: Statement, state: Mapping[str, np.ndarray]
) -> tuple[Collocation, Reference, UpdatePolicy]:
    """Return what `equations_state` stored."""

    def jets(kind: str, sites: Sequence[Site]) -> list[Jets]:
        return [{field: state[_key(kind, index, field)] for field in site.fields} for index, site in enumerate(sites)]

    count = sum(key.startswith("points_") for key in state)
    collocation = Collocation(
        statement,
        degrees=tuple(state["degrees"].tolist()),
        tolerance=float(state["tolerance"]),
        scales=Scales.restore(statement, state, "size_"),
        unknowns=state["size_unknowns"],
        square=bool(state["square"]),
        placed=[(state[f"points_{index}"], state[f"weights_{index}"]) for index in range(count)],
    )
    at_sites = jets("equations", collocation.sites), jets("data", collocation.data_sites)
    return collocation, Reference(*at_sites, state["reference_unknowns"]), UpdatePolicy(int(state["moving"]))


def _key(kind: str, index: int, field: Field) -> str:
    return ".".join((kind, str(index), field.name, *field.axes))
