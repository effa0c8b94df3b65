"""The linearised Stokes operator [[A, B'], [B, 0]], applied without a matrix."""

from dataclasses import dataclass

import numpy as np

from pdeinfer.linalg.parallel import allreduce, global_range
from pdeinfer.stokes.discretisation import kernels
from pdeinfer.stokes.discretisation.cells import Batches, pack
from pdeinfer.stokes.discretisation.space import Space

GREATEST_CONTRAST = 1e100  # far beyond what can be solved, but short of overflow


@dataclass(frozen=True)
class Tangent:
    """How stress answers a change de of strain rate and dp of pressure, at the quadrature points:

    2 viscosity de + viscosity (S (T:de) + T (S:de)) + pressure_slope dp, where (S, T) is `anisotropy`.
    """

    viscosity: np.ndarray
    anisotropy: tuple[np.ndarray, np.ndarray] | None = None
    pressure_slope: np.ndarray | None = None


class Operator:
    """Works in units in which the domain's length and the mid-range of log viscosity are one.

    That makes residual norms independent of the user's units, and keeps single precision in range.
    """

    def __init__(self, space: Space, tangent: Tangent) -> None:
        self.space, self.tangent, self.anisotropic = space, tangent, tangent.anisotropy is not None
        least, greatest = global_range(space.comm, tangent.viscosity)
        if greatest > least * GREATEST_CONTRAST:
            raise ValueError(f"the viscosity ranges from {least:.1e} to {greatest:.1e}, which is too wide to solve")
        self.contrast, length = greatest / least, space.mesh.domain.length
        self.stiffness = least * self.contrast**0.5 * length ** (space.dim - 2)
        self.area = length ** (space.dim - 1)
        self._coefficients: dict[str, np.ndarray] = {}

    def coefficients(self, dtype: str) -> np.ndarray:
        """The weighted viscosity and its anisotropy, as the kernels read them."""
        if dtype not in self._coefficients:
            values = self.tangent.viscosity * self.space.quadrature.weights / self.stiffness
            if self.tangent.anisotropy is not None:
                s, t = (tensor[..., *np.triu_indices(self.space.dim)] for tensor in self.tangent.anisotropy)
                values = np.dstack([values, s * values[..., None], t])
            self._coefficients[dtype] = pack(values, dtype)
        return self._coefficients[dtype]

    def add(
        self,
        batches: Batches,
        *,
        velocity: np.ndarray | None = None,
        pressure: np.ndarray | None = None,
        force: np.ndarray | None = None,
        mass: np.ndarray | None = None,
    ) -> None:
        """force += A velocity + B' pressure and mass += B velocity, for the arguments given, on the local nodes."""
        scale = np.array([1 / self.area], dtype=batches.dtype)
        viscous = velocity is not None and force is not None
        gradient, divergence = pressure is not None, mass is not None
        batches.run(
            kernels.stokes,
            self.coefficients(batches.dtype) if viscous else scale,
            batches.cell_numbers,
            scale,
            *(scale if array is None else array for array in (velocity, pressure, force, mass)),
            terms=(viscous, gradient, divergence, self.anisotropic and viscous),
        )

    def product(self, x: np.ndarray, y: np.ndarray, transpose: bool = False) -> None:
        """y = K x, for an expanded x."""
        space, slope = self.space, self.tangent.pressure_slope
        (pressure, velocity), (mass, force) = space.split(x), space.split(y)
        y.fill(0)
        self.add(space.batches, velocity=velocity, pressure=pressure, force=force, mass=mass)
        if slope is not None and transpose:
            y += space.load(source=np.einsum("cqab,cqab->cq", slope, space.strain_rate(x)) / self.area)
        elif slope is not None:
            y += space.load(stress=slope * (space.pressure(x) / self.area)[..., None, None])
        space.balance_mass(mass)
        space.constraints.collect(force)

    def apply(self, x: np.ndarray, y: np.ndarray, transpose: bool = False) -> None:
        """y = K x, for the unknowns x of a flow that is at rest on the boundary. It expands x in place."""
        pressure, velocity = self.space.split(x)
        self.space.centre_pressure(pressure)
        self.space.constraints.expand(velocity)
        self.product(x, y, transpose)

    def residual(self, load: np.ndarray, flow: np.ndarray) -> np.ndarray:
        """load - K flow, in the user's units."""
        result = np.zeros_like(load)
        if allreduce(self.space.comm, flow.any()):
            self.product(self.scaled_flow(flow), result)
        return load - self.scaled_load(result, -1)

    def norm(self, load: np.ndarray) -> float:
        """The Euclidean norm of a load, in the operator's units."""
        scaled = self.scaled_load(load)
        return float(allreduce(self.space.comm, scaled @ scaled)) ** 0.5

    def scaled_load(self, load: np.ndarray, direction: int = 1) -> np.ndarray:
        """From the user's units to the operator's, or with `direction` -1 back."""
        return self._scaled(load, self.area**-direction, self.stiffness**-direction)

    def scaled_flow(self, flow: np.ndarray, direction: int = 1) -> np.ndarray:
        """Like `scaled_load`, for a flow."""
        return self._scaled(flow, (self.area / self.stiffness) ** direction, 1.0)

    def _scaled(self, x: np.ndarray, pressure_factor: float, velocity_factor: float) -> np.ndarray:
        result = x * velocity_factor
        self.space.split(result)[0][:] = self.space.split(x)[0] * pressure_factor
        return result
