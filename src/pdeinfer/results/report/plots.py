"""The plots of a result, by name."""

from collections.abc import Callable, Sequence
from functools import partial

import xarray as xr

from pdeinfer.errors import InputError
from pdeinfer.figures import Plot
from pdeinfer.models import registry
from pdeinfer.problem.statement import Statement
from pdeinfer.results import summary
from pdeinfer.results.report.plot_data import plot_fits, plot_prior_predictive, plot_residuals
from pdeinfer.results.report.plot_fields import plot_fields, plot_map
from pdeinfer.results.report.plot_unknowns import plot_pairs, plot_traces, plot_unknowns
from pdeinfer.results.store import groups

MOST_PANELS = 12


def field_names(tree: xr.DataTree) -> list[str]:
    """Return the names of the outputs that vary along a coordinate."""
    variables = tree["posterior"].dataset.data_vars
    return [
        str(name)
        for name, values in variables.items()
        if set(values.dims[2:]) - {groups.component_dimension(str(name))}
    ]


def available(tree: xr.DataTree, record: summary.Record, statement: Statement) -> dict[str, Callable[[], Plot]]:
    """The plots for which this result has something to show."""
    fields, unknowns = field_names(tree)[:MOST_PANELS], list(record["unknowns"])[:MOST_PANELS]
    tables = groups.examined_tables(tree)[:MOST_PANELS]
    with_prior = [table for table in tables if "prior_mean" in table and not table.attrs["held_out"]]
    state = groups.arrays_of(tree["model_state"].dataset)
    paired = list(record.get("prior_influence", ()))  # the unknowns without the noise, if they have draws enough
    mapped, draws = _mapped(statement), {name: tree["posterior"][name].to_numpy() for name in record["unknowns"]}
    offers: dict[str, tuple[object, Callable[[], Plot]]] = {
        "fields": (fields, partial(plot_fields, tree, fields, statement)),
        "map": (mapped, partial(plot_map, tree, next(iter(mapped), ""), statement)),
        "unknowns": (unknowns, partial(plot_unknowns, tree, unknowns, _heading(record))),
        "pairs": (paired[1:], partial(plot_pairs, tree, paired)),
        **{name: (True, draw) for name, draw in registry.plots(record["model"], statement, state, draws).items()},
        "traces": (unknowns if record["chains"] > 1 else [], partial(plot_traces, tree, unknowns)),
        "fits": (tables, partial(plot_fits, tables)),
        "residuals": (tables, partial(plot_residuals, tables)),
        "prior": (with_prior, partial(plot_prior_predictive, with_prior)),
    }
    return {name: draw for name, (content, draw) in offers.items() if content}


def plot(tree: xr.DataTree, record: summary.Record, statement: Statement, what: str | Sequence[str] | None) -> Plot:
    """Return the plot of these fields or unknowns, or of this name."""
    offers, fields = available(tree, record, statement), field_names(tree)
    names = [what] if isinstance(what, str) else list(what or list(offers)[:1])
    if len(names) == 1 and names[0] in _mapped(statement):
        return plot_map(tree, names[0], statement)
    if names and set(names) <= set(fields):
        return plot_fields(tree, names, statement)
    if len(names) == 1 and names[0] in offers:
        return offers[names[0]]()
    if names and set(names) <= set(record["unknowns"]):
        return plot_unknowns(tree, names, _heading(record))
    choices = ", ".join([*fields, *record["unknowns"], *offers])
    raise InputError(f"cannot plot {what!r}; this result has: {choices}")


def _mapped(statement: Statement) -> list[str]:
    """The unknown functions of two or more space coordinates."""
    return [each.name for each in statement.functions if not each.argument and len(set(each.axes) - {"t"}) > 1]


def _heading(record: summary.Record) -> str:
    return "dropout" if record["engine"] == "dropout" else "posterior"
