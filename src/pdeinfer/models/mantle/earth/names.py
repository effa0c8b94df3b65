"""The names that a mantle problem has without declaring them: parameters of the flow law, and what the flow gives."""

from collections.abc import Mapping
from typing import NamedTuple

from pdeinfer.models.mantle.earth.earth import Earth
from pdeinfer.problem.keys import ConstantKeys, UnknownKeys
from pdeinfer.problem.units import parse_quantity

WEAKEST, USUAL_FACTOR, NARROW_CORE = 1e-6, 1e-4, 5.0  # the last in km
PLATE_MOTION = "plate motion"  # the rows of `Plates.motions`; no expression can spell it


class Default(NamedTuple):
    """What a parameter is unless the problem says otherwise."""

    unit: str
    stated: str | float  # a prior, or a known value


PARAMETERS = {
    "mu_upper": Default("Pa*s", "LogNormal(median=1e20, factor=3)"),
    "mu_lower": Default("Pa*s", "LogNormal(median=1e22, factor=3)"),
    "E": Default("kJ/mol", "LogNormal(median=500, factor=1.3)"),
    "n": Default("", "LogNormal(median=3, factor=1.2)"),
    "tau_yield": Default("MPa", "LogNormal(median=120, factor=2)"),
    "E_lower": Default("kJ/mol", 175.0),
    "slab_buoyancy": Default("", 1.0),
    "deep_buoyancy": Default("", 1.0),
}


class Reading(NamedTuple):
    """A quantity that is read from the flow."""

    unit: str
    logarithmic: bool = False  # positive, and spread over decades


def parameters_of(earth: Earth) -> dict[str, Default]:
    """A zone resists as its viscosity over its width, so a wider one has a greater factor to the same effect."""
    wider = max(earth.sizes.core / NARROW_CORE, 1.0)
    prior = f"LogNormal(median={min(USUAL_FACTOR * wider, 0.01):.2g}, factor=4)"
    return PARAMETERS | {f"w_{zone}": Default("", prior) for zone in earth.zones}


def surface_fields(earth: Earth) -> dict[str, Reading]:
    """Return the readings that vary over the surface."""
    velocity = dict.fromkeys(earth.geometry.components, Reading("mm/yr"))
    return velocity | {"topography": Reading("km"), "strain_rate": Reading("1/s", logarithmic=True)}


def integrals(earth: Earth) -> dict[str, Reading]:
    """Return the readings that are one number each: of a weak zone, or of a region."""
    each_zone = {
        "shear": Reading("MPa", logarithmic=True),
        "normal": Reading("MPa"),
        "dissipation": Reading("W/m" if earth.geometry.dim == 2 else "W", logarithmic=True),
    }
    zones = {f"{name}_{zone}": reading for zone in earth.zones for name, reading in each_zone.items()}
    return zones | {f"viscosity_{region}": Reading("Pa*s", logarithmic=True) for region in earth.regions}


def with_defaults(
    earth: Earth, constants: Mapping[str, ConstantKeys], unknowns: Mapping[str, UnknownKeys]
) -> tuple[dict[str, ConstantKeys], dict[str, UnknownKeys]]:
    """The user's own, in the usual unit where they state none; and the parameters that they leave out."""
    defaults, known, unknown = parameters_of(earth), dict(constants), {}
    named = {key: [name.strip() for name in key.split(",")] for key in unknowns}
    for name, (unit, stated) in defaults.items():
        if name in constants:
            if constants[name].unit is None and _is_bare(constants[name].value):
                known[name] = constants[name].model_copy(update={"unit": unit})
        elif name in unknowns:
            unknown[name] = unknowns[name]
        elif not any(name in names for names in named.values()):
            if isinstance(stated, str):
                unknown[name] = UnknownKeys(prior=stated, unit=[unit])
            else:
                known[name] = ConstantKeys(value=stated, unit=unit)
    for key, keys in unknowns.items():
        usual = [defaults[name].unit if name in defaults else "" for name in named[key]]
        unknown[key] = keys.model_copy(update={"unit": keys.unit or usual})
    return known, unknown


def _is_bare(value: object) -> bool:
    if isinstance(value, str):
        return value.strip()[:1].isdigit() and parse_quantity(value)[1] is None
    return not isinstance(value, list)
