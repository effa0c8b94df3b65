"""Units. Pint knows their names and sizes, and is not even imported for a problem that has none."""

import math
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

from pdeinfer.caches import UNITS_VARIABLE
from pdeinfer.errors import InputError
from pdeinfer.problem.messages import nearest, shorten

type Powers = tuple[tuple[str, float], ...]

_QUANTITY = re.compile(r"\s*([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf(?:inity)?\b))\s*(.*)", re.DOTALL)
_EXPONENT = re.compile(r"\^\s*(?:[-+]?\d{1,2}(?:\.\d+)?|\([-+]?\d{1,2}(?:\.\d+)?(?:/[1-9])?\))(?!\s*[\^\d.])")
_SYMBOLS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹\u2212º˚·⋅", "-0123456789-°°**") | {ord("℃"): "°C", ord("℉"): "°F"}
_DEGREES = r"(?i)(?:\bdeg(?:rees?|s|\.)?|°|^[o*])[ _]?"
_SPELLINGS: tuple[tuple[str, Any], ...] = (  # those of UDUNITS and of people, and then Pint's
    (_DEGREES + r"(?:c|celsius|centigrade)\b|\bcentigrade\b", "degC"),
    (_DEGREES + r"f(?:ahrenheit)?\b", "degF"),
    (_DEGREES + r"k(?:elvin)?\b", "K"),
    (r"(?i)\bdegrees?_?(?:north|east|true|[net])\b", "degree"),
    (r"^(?:1[eE]|10\^)\+?(-?)0*(\d\d?)(?![\d.])", r"ten^\1\2"),
    (r"(?<=[^\W\d])\.(?=\s|/|$)", ""),  # min.
    (r"([^\W\d](?:\^?-?\d)?)\.(?=[^\W\d])", r"\1*"),  # kg.m-2.s-1
    (r"\b[A-Z][A-Za-z]{3,}(?![^\W\d]|\d[^\W\d])", lambda word: _as_known(word[0])),  # Percent
    (r"(?<=[a-z]) (?=H2O|Hg)", ""),
    (r"^/", "1/"),
    (r"(?<=[^\W\d])(-?\d+)(?![\w.])", r"^\1"),
)
_EVERYDAY = re.compile(
    r"(?!milliyear)(nano|micro|milli|kilo|mega|giga)?(meter|second|gram|liter|pascal|bar|watt|joule|newton|volt|ampere|ohm|hertz"
    r"|siemens|mole|kelvin|year|becquerel|tesla)|(centi|deci)(meter|bar|poise|siemens)|hecto(pascal|are)|hectare|micron"
    r"|minute|hour|day|week|inch|foot|yard|mile|knot|gallon|pound|.*_per_square_inch|mile_per_hour|meter_per_second|cfs"
    r"|(micro|milli|nano)molar|.*_(H2O|Hg).*|torr|standard_atmosphere|delta_degree_Fahrenheit|radian|percent|pct|permille"
    r"|ppm|ten|cell|degree"
)
_CASES = {"c": "degC", "f": "degF", "k": "K", "pa": "Pa", "hpa": "hPa", "kpa": "kPa", "mpa": "MPa", "myr": "Myr"}
_FURTHER_UNITS = ("cell = count", "ten = 10", "cfs = foot^3 / s", "pct = percent")


@dataclass(frozen=True)
class Unit:
    """A product of powers of named units, with an offset if it is a temperature scale."""

    powers: Powers = ()  # of Pint's names
    offset: float = 0.0  # what to add to a value to count from absolute zero: 273.15 for degC
    text: str | None = field(default=None, compare=False)  # as the user wrote it

    @cached_property
    def scale(self) -> float:
        """Its size in SI units."""
        return math.exp(sum(exponent * math.log(_definition(name)[0]) for name, exponent in self.powers))

    @cached_property
    def dimensions(self) -> Powers:
        """The powers of Pint's base dimensions, such as [length]."""
        pairs = [(base, each * exponent) for name, exponent in self.powers for base, each in _definition(name)[1]]
        return tuple(sorted(_collected(pairs)))

    @property
    def is_temperature(self) -> bool:
        return self.dimensions == (("[temperature]", 1),)

    @property
    def is_everyday(self) -> bool:
        """Whether it is made of units in common use. Pint also knows the rod, the hand and the point."""
        return bool(self.powers) and all(_EVERYDAY.fullmatch(name) for name, _ in self.powers)

    def measures_like(self, other: "Unit") -> bool:
        """Whether the two have the same dimensions."""
        return self.dimensions == other.dimensions

    def equals(self, other: "Unit") -> bool:
        """Whether a number means the same in both."""
        return self.measures_like(other) and math.isclose(self.scale, other.scale) and self.offset == other.offset

    @property
    def difference(self) -> "Unit":
        """The unit of a difference of two values."""
        return Unit(self.powers) if self.offset else self

    @property
    def label(self) -> str | None:
        """Text that `parse_unit` reads back; None for a pure number."""
        if not self.powers:
            return None
        if self.text:
            return self.text
        if self.offset:
            return "degC" if self.powers[0][0] == "kelvin" else "degF"
        above = "*".join(_raised(name, exponent) for name, exponent in self.powers if exponent > 0)
        return "/".join([above or "1", *(_raised(name, -exponent) for name, exponent in self.powers if exponent < 0)])

    def __str__(self) -> str:
        return self.label or "no unit"

    def __mul__(self, other: "Unit") -> "Unit":
        return Unit(_collected([*self.powers, *other.powers]))

    def __pow__(self, power: float) -> "Unit":
        return Unit(_collected([(name, exponent * power) for name, exponent in self.powers]))

    def __truediv__(self, other: "Unit") -> "Unit":
        return self * other**-1

    def reduced(self) -> "Unit":
        """With one unit for each dimension: m/day*min becomes m."""
        if self.text or self.offset:
            return self
        first: dict[Powers, str] = {}
        merged = [(first.setdefault(_definition(name)[1], name), exponent) for name, exponent in self.powers]
        return Unit(_collected(merged)) if self.dimensions else PURE

    def factor(self, target: "Unit") -> float:
        """How many of `target` make one of this unit."""
        if self.dimensions != target.dimensions:
            raise InputError(f"the units do not match: {_described(self)} against {_described(target)}")
        try:
            factor = math.prod(_definition(name)[0] ** exponent for name, exponent in (self / target).powers)
        except OverflowError:
            factor = math.inf
        if not 1e-200 < factor < 1e200:
            raise InputError(f"{self} and {target} are too far apart to convert")
        short = float(f"{factor:.10g}")
        return short if math.isclose(short, factor, rel_tol=1e-14) else factor

    def convert(self, value: Any, target: "Unit") -> Any:
        """A value in this unit, as one in `target`."""
        factor = self.factor(target)
        return value * factor + (self.offset * factor - target.offset)


PURE = Unit()


def _collected(pairs: list[tuple[str, float]]) -> Powers:
    total: dict[str, float] = {}
    for name, exponent in pairs:
        total[name] = total.get(name, 0) + exponent
    nearly_whole = {name: round(each) if abs(each - round(each)) < 1e-9 else each for name, each in total.items()}
    return tuple((name, exponent) for name, exponent in nearly_whole.items() if exponent)


def _raised(name: str, exponent: float) -> str:
    symbol = name if name in ("day", "hour", "year") else _registry().get_symbol(name)
    symbol = symbol if symbol.isascii() else name.replace("micrometer", "um")
    return symbol if exponent == 1 else f"{symbol}^{exponent:.12g}"


def _described(unit: Unit) -> str:
    if not unit.dimensions:
        return str(unit)
    parts = (name.strip("[]") + ("" if exponent == 1 else f"^{exponent:g}") for name, exponent in unit.dimensions)
    return f"{unit} ({' '.join(parts)})"


@cache
def _registry() -> Any:
    import pint

    try:  # reading Pint's definitions afresh takes a quarter of a second
        registry: Any = pint.UnitRegistry(cache_folder=os.environ.get(UNITS_VARIABLE))
    except Exception:  # a cache that is damaged, or that cannot be written
        registry = pint.UnitRegistry()
    for definition in _FURTHER_UNITS:
        registry.define(definition)
    return registry


@cache
def _definition(name: str) -> tuple[float, Powers]:
    registry = _registry()
    size = registry.Quantity(1.0, name).to_base_units()
    return float(size.magnitude), tuple(sorted((base, float(each)) for base, each in size.dimensionality.items()))


@lru_cache(maxsize=1024)
def parse_unit(text: str | None) -> Unit:
    """The unit in a text such as m^2/s, m2 s-1, m²/s, W/(m K), 1/hour, degC, %, degrees_Celsius or 1e-3 m."""
    try:
        return _parse((text or "").strip())
    except _UndefinedUnit as error:
        close = nearest(error, [known for known in _registry() if known.isascii()], 0.6)
        raise InputError(f"there is no unit {shorten(error)}" + f"; did you mean {close!r}?" * bool(close)) from None


class _UndefinedUnit(InputError):
    """Holds the name alone, as the search for a similar one is slow."""


@lru_cache(maxsize=20_000)
def _unit_or_none(text: str) -> Unit | None:
    try:
        return _parse(text) if text else None
    except InputError:
        return None


def everyday_unit(text: str) -> Unit | None:
    """The unit in common use that `text` is, if any. A lone C or F is a temperature."""
    unit = _unit_or_none(_CASES[text.lower()] if text in ("C", "F") else text)
    return unit if unit and unit.is_everyday else None


def fitting_unit(text: str, needed: Unit | None) -> Unit | None:
    """`text` as a unit with the dimensions of `needed`, if it is one in any case: [MIN] is minutes, (C) is degC."""
    recased = re.sub(r"[a-z]+", lambda word: _CASES.get(word[0], word[0]), text.lower())
    units = [unit for unit in map(_unit_or_none, (text, text.lower(), recased)) if unit]
    fitting = [unit for unit in units if needed is None or unit.measures_like(needed)]
    return max(fitting, key=lambda unit: needed is None or unit.is_everyday, default=None)


def units_in_name(name: str, needed: Unit) -> list[Unit]:
    """The units that a name such as h_cm, TempF or flow_m3_per_day may hold, the likeliest first.

    Those with other dimensions than `needed` count only if they are long, come last and follow no number: p_kPa.
    """
    words = re.findall(r"(?:[^\W_]|[°%]|-(?=\d))+", name)[-8:]
    texts = []
    for end in range(len(words), 0, -1):
        for start in range(max(end - 4, 0), end):
            part = words[start:end]
            texts += [" ".join(part).replace("per ", "/ "), "/".join(part)]
            if len(part) == 1:  # TempF and m3s
                texts += re.findall(r"(?<=[a-z]{2})[A-Z].*|(?<=\w)[°%].*", part[0])
                texts += [f"{part[0][:cut]}/{part[0][cut:]}" for cut in (1, 2) if start and needed.dimensions[1:]]
            if (start == 0 and len(re.sub(r"\d", "", part[0])) < 2) or (part == ["in"] and end < len(words)):
                texts = [text for text in texts if text.split("/")[0].split(" ")[0] != part[0]]
    units = [unit for text in texts if (unit := fitting_unit(text, needed)) and unit.is_everyday]
    if needed.dimensions and words[1:] and words[-1] not in ("in", "bar") and not words[-2].isdigit():
        last = everyday_unit(words[-1]) if len(words[-1]) > 1 else None
        units += [last] if last and last.dimensions and not last.measures_like(parse_unit("s")) else []
    return units


def _parse(text: str) -> Unit:
    if text in ("", "1", "-", "dimensionless", "unitless"):
        return PURE
    powers = _pint_powers(text)
    if any(_registry()._units[name].is_logarithmic for name, _ in powers):
        raise InputError(f"the logarithmic unit {shorten(text)} is not supported")
    unit = Unit(tuple((_interval(name), exponent) for name, exponent in powers), text=text)
    if len(powers) == 1 and powers[0][1] == 1 and not _registry()._units[powers[0][0]].is_multiplicative:
        zero = _registry().Quantity(0.0, powers[0][0]).to("kelvin").magnitude
        return replace(unit, offset=round(zero / unit.scale, 9))
    return unit


def _as_known(word: str) -> str:
    return word if word in _registry() else word.lower()


def _interval(name: str) -> str:
    """The unit in which differences of `name` are counted."""
    name = name if _registry()._units[name].is_multiplicative else f"delta_{name}"
    return "kelvin" if name == "delta_degree_Celsius" else name


def _pint_powers(text: str) -> list[tuple[str, float]]:
    from pint import UndefinedUnitError

    plain = text[:81].translate(_SYMBOLS).replace("**", "^")
    for spelling, meaning in _SPELLINGS:
        plain = re.sub(spelling, meaning, plain)
    # Pint does arithmetic on any number in a unit, and would never finish 9^9^9.
    if len(text) > 80 or re.search(r"\^|(?<![^\W\d])\d", re.sub(r"^1\s*/", "", _EXPONENT.sub("", plain))):
        raise InputError(f"{shorten(text)} is not a unit; write it like m^3/day or W/(m K)")
    if re.search(r"/\s*[^\s()/*]+\s+[^\s/*)]", plain):
        raise InputError(f"the unit {shorten(text)} is ambiguous; put brackets round what is below the line")
    try:
        powers = [(name, float(each)) for name, each in _registry().parse_units_as_container(plain).items()]
    except UndefinedUnitError as error:
        raise _UndefinedUnit(error.unit_names[0]) from None
    except Exception:  # Pint's tokenizer raises whatever Python's does
        raise InputError(f"{shorten(text)} is not a unit; write it like m^3/day or W/(m K)") from None
    if any(abs(exponent) > 12 for _, exponent in powers):
        raise InputError(f"the unit {shorten(text)} has a power above 12")
    return powers


def parse_quantity(value: float | str) -> tuple[float, Unit | None]:
    """A number, or text such as "788 m^3/day". The unit is None where none is written."""
    if not isinstance(value, str):
        return float(value), None
    match = _QUANTITY.fullmatch(value.replace("\u2212", "-"))
    if not match or match[2].startswith(","):
        raise InputError(f'{shorten(value)} is not a number or a quantity such as "0.2 m"')
    return float(match[1]), parse_unit(match[2]) if match[2].strip() else None


def magnitude(value: float | str, unit: "Unit | str | None", *, difference: bool = False) -> float:
    """A number or a quantity, in `unit`. A bare number is taken to be in it already."""
    target = unit if isinstance(unit, Unit) else parse_unit(unit)
    number, stated = parse_quantity(value)
    if stated is None:
        return number
    return number * stated.factor(target) if difference else stated.convert(number, target)
