"""The mantle's flow on one mesh: parameters in, readings and their derivatives out."""

from collections import deque
from collections.abc import Callable, Mapping

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.models.mantle.layout import ReadingLayout
from pdeinfer.models.mantle.meshing import mesh_of
from pdeinfer.models.mantle.observations import MantleObservation, ObservationOperator
from pdeinfer.models.mantle.physics import Medium, Physics
from pdeinfer.models.mantle.structure import Structure
from pdeinfer.models.stokes.flow import FlowSolver, SolvedFlow, refusing
from pdeinfer.stokes import Flow, FreeSlip, Mesh, Options, Stokes

# Of the residual. Newton's last step must be small too, so velocities are better than this.
TOLERANCE = {2: 1e-5, 3: 1e-4}
SETTLED = 3e-3  # the change of the readings in a whole Newton step, after which about a tenth of that is left
DERIVATIVE_TOLERANCE = 1e-3


class MantleFlow(FlowSolver):
    """Its cells are halved `refine` times. Below zero they are doubled, and the weak zones widen with them.

    A given `mesh` is halved only in part, and so shows the `share` of the change that halving all of it would.
    """

    def __init__(
        self,
        layout: ReadingLayout,
        refine: int = 0,
        tolerance: float | None = None,
        mesh: Mesh | None = None,
        share: float = 1.0,
    ) -> None:
        earth = layout.earth
        dim, structure = earth.geometry.dim, Structure(earth, 2.0 ** max(-refine, 0))
        with refusing("mantle.mesh"):
            stokes = Stokes(mesh or mesh_of(structure, 2.0**-refine), FreeSlip())
        super().__init__(stokes, Options(rtol=tolerance or TOLERANCE[dim]), tolerance or DERIVATIVE_TOLERANCE)
        self.earth, self.share, self._settles = earth, share, tolerance is None
        self.medium = Medium(structure, self.stokes)
        self.operator = ObservationOperator(layout, self.stokes, self.medium)
        for name in self.operator.empty()[:1] if refine >= 0 else ():
            raise InputError(
                f"mantle: {name}{earth.suffix} is read from a place too small for the mesh; enlarge it, or refine"
            )

    def solve(self, values: Mapping[str, float], guess: Flow | None = None) -> "SolvedMantle":
        """From `guess`, else from the nearest earlier flow. `values` has every parameter, in its usual unit."""
        physics = Physics(self.medium, values)
        return SolvedFlow(self, physics, self.solution(physics, self._place(values), guess, self._stopping(physics)))

    def _stopping(self, physics: Physics) -> Callable[[Flow], bool]:
        """Ends Newton's method once the readings have settled. The residual lingers where rock begins to yield."""
        flows: deque[Flow] = deque(maxlen=2)
        velocities: deque[np.ndarray] = deque(maxlen=2)

        def settled(flow: Flow) -> bool:
            flows.append(flow)
            velocities.append(self.operator.probe.velocity(flow))
            if len(flows) < 2 or np.linalg.norm(np.subtract(*velocities)) > SETTLED * np.linalg.norm(velocities[1]):
                return False
            return self.operator.layout.distance(*(self.observation(physics, each).values for each in flows)) < SETTLED

        return lambda flow: self._settles and settled(flow)

    def observation(self, physics: Physics, flow: Flow) -> MantleObservation:
        return MantleObservation(self.operator, flow, physics.viscosity)

    def _place(self, values: Mapping[str, float]) -> np.ndarray:
        """Logarithms, weighted by about how much each changes the viscosity."""
        weights = {"n": 4.0, "E": 3.0, "slab_buoyancy": 3.0}
        return np.array([weights.get(name, 1.0) * np.log(values[name]) for name in self.earth.parameters])


type SolvedMantle = SolvedFlow[MantleFlow, Physics]
