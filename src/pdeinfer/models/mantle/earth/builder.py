"""The `Statement` of a problem with a [mantle] section."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pdeinfer.errors import InputError
from pdeinfer.models.mantle.earth import names
from pdeinfer.models.mantle.earth.earth import MantleStatement, earth_of
from pdeinfer.models.mantle.earth.tables import own_tables, with_model_error
from pdeinfer.problem import measurements
from pdeinfer.problem.build import Builder
from pdeinfer.problem.language import tensors
from pdeinfer.problem.language.terms import Term
from pdeinfer.problem.messages import at, no_such
from pdeinfer.problem.priors import is_positive
from pdeinfer.problem.statement import Domain, Quantity, Statement, Table
from pdeinfer.problem.units import parse_unit
from pdeinfer.symbolic import calculus
from pdeinfer.symbolic.expression import Expression, Field, Parameter

_OWN = ("fields", "equations", "initial", "domain", "boundary", "inputs", "experiments")


class MantleBuilder(Builder):
    """Supplies the domain, fields, parameters and tables that [mantle] implies."""

    def build(self) -> Statement:
        problem = self.problem
        assert problem.mantle is not None
        for key in _OWN:
            if getattr(problem, key) != type(problem).model_fields[key].get_default(call_default_factory=True):
                raise InputError(f"{key}: [mantle] brings its own equations, fields and domain; leave this out")
        with at("mantle"):
            self.earth = earth_of(problem.mantle, self.files)
        constants, unknowns = names.with_defaults(self.earth, problem.constants, problem.unknowns)
        self.problem = problem.model_copy(update={"constants": constants, "unknowns": unknowns})
        statement = super().build()
        if statement.functions:
            raise InputError(f"unknowns.{statement.functions[0].name}: a mantle problem has no unknown functions")
        own = [table.name for table in (*statement.tables, *statement.held_out)]
        integrals = tuple(names.integrals(self.earth))
        statement = replace(statement, integrals=integrals, table_names=tuple(dict.fromkeys(own)), own_equations=True)
        return MantleStatement(**vars(statement), earth=replace(self.earth, parameters=self.parameters))

    def _stated_domain(self) -> Domain:
        return Domain(self.earth.geometry.axes, ())

    def _fields(self) -> Iterator[Quantity]:
        surface = names.surface_fields(self.earth)
        for name, reading in (surface | names.integrals(self.earth)).items():
            with at("mantle"):
                self._claim(name, "mantle")
            self._declare(name, tensors.tensor(Term(Field(name), parse_unit(reading.unit))))
        yield from (Quantity(name, Field(name), parse_unit(each.unit).label) for name, each in surface.items())

    def _observable(self) -> list[str]:
        return list(names.surface_fields(self.earth))

    def _all_tables(self) -> Iterator[measurements.Held]:
        with at("mantle"):
            own = list(own_tables(self.earth, self.scope, self.files))
        yield from own
        for table, held in super()._all_tables():
            if table.name in (each.name for each, _ in own):
                raise InputError(f"data: [mantle] has a table called {table.name}; give this one another name")
            yield table, held

    def _with_default_noise(self, table: Table, held: np.ndarray, place: str) -> Table:
        return with_model_error(table, self.earth.geometry, held)

    def _used(self, statement: Statement) -> list[Expression]:
        """Also refuses what nothing uses, since it is most likely a parameter's name misspelt."""
        self.parameters, usual = {}, names.parameters_of(self.earth)
        for name, default in usual.items():
            with at(name):
                term = tensors.scalar(self.scope.value(name, None), "a parameter")
                self.parameters[name] = self.scope.convert(term, parse_unit(default.unit))
                _require_positive(name, statement)
        used = [*super()._used(statement), *self.parameters.values()]
        seen = set(calculus.nodes(*used, *(each.expression for each in statement.defined)))
        for name in (*(each.name for each in statement.unknowns), *statement.constants):
            if Parameter(name) not in seen and not any(name in str(each) for each in self.problem.predict.values()):
                with at("constants" if name in statement.constants else "unknowns"):
                    raise no_such("parameter of the mantle", name, usual)
        return used


def _require_positive(name: str, statement: Statement) -> None:
    if statement.constants.get(name, 1.0) <= 0:
        raise InputError("must be positive")
    if name.startswith("w_") and not names.WEAKEST <= statement.constants.get(name, 1.0) <= 1:
        raise InputError(f"a weak factor lies between {names.WEAKEST:g} and 1")
    for prior in (unknown.prior for unknown in statement.unknowns if unknown.name == name):
        far_above = prior.family == "Normal" and prior.parameters["mean"] > 4 * prior.parameters["sd"]
        if not is_positive(prior) and not far_above:
            raise InputError("its prior allows values below zero; use LogNormal or LogUniform")
