"""The mantle at the mode, from the arrays that its model keeps in a result. A section's names end in its own."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.gridspec import SubplotSpec

from pdeinfer.figures import BLUE, GREY, INK, ORANGE, Plot, styled
from pdeinfer.models.mantle.earth.earth import Earth, MantleStatement
from pdeinfer.problem.statement import Statement

type State = Mapping[str, np.ndarray]

WIDTH = 9.5  # inches
CLOSE_UP, CLOSE_DEPTH = 3.5, 260.0  # degrees on each side, and km
MOST_CLOSE_UPS = 3


def available(statement: Statement, state: State, draws: State) -> dict[str, Callable[[], Plot]]:
    """Return by name the plots for which `state` has the arrays, and that of the trenches if `draws` have several."""
    offers = {"flow": ("portrait_cells", _plot_flow), "plates": ("portrait_measured", _plot_plates)}
    plots: dict[str, Callable[[], Plot]] = {}
    for suffix in (key.removeprefix("portrait_cells") for key in state if key.startswith("portrait_cells")):
        own = {key.removesuffix(suffix): each for key, each in state.items() if key.endswith(suffix)}
        plots |= {name + suffix: partial(draw, own) for name, (key, draw) in offers.items() if key in own}
    assert isinstance(statement, MantleStatement)
    earth = statement.earth
    trenches = np.unique(earth.zone_of_step[earth.steps.kind == "trench"])
    factors = {int(zone): draws[name] for zone in trenches if (name := f"w_{earth.zones[zone]}") in draws}
    if plots and earth.geometry.dim == 3 and len(factors) > 1:
        plots["coupling"] = partial(_plot_coupling, earth, factors, state["portrait_cells"])
    return plots


@styled
def _plot_coupling(earth: Earth, factors: Mapping[int, np.ndarray], cells: np.ndarray) -> Plot:
    low, median, high = np.array([np.quantile(np.log10(each), [0.025, 0.5, 0.975]) for each in factors.values()]).T
    figure = Plot(figsize=(WIDTH, 7.2), layout="constrained")
    grid, (lon, lat) = figure.add_gridspec(2, 2, width_ratios=[3, 1]), earth.geometry.points(earth.steps.place).T
    rows = np.isin(earth.zone_of_step, list(factors))
    shown = {
        "Coupling of the trenches: log10 of the weak factor": (median, "coolwarm"),
        "Its uncertainty: the sd of that logarithm": ([np.log10(each).std() for each in factors.values()], "viridis"),
    }
    for row, (title, (values, colours)) in enumerate(shown.items()):
        axes = _map(title, cells, figure, grid[row, 0])
        axes.scatter(lon, lat, s=0.5, color=GREY, linewidths=0, rasterized=True)
        own = np.take(values, np.searchsorted(list(factors), earth.zone_of_step[rows]))
        figure.colorbar(axes.scatter(lon[rows], lat[rows], s=16, c=own, cmap=colours, rasterized=True), shrink=0.7)
    order, axes = (
        np.argsort(median),
        figure.add_subplot(grid[:, 1], title="95% intervals", xlabel="log10 of the factor"),
    )
    names = [earth.zones[zone] for zone in np.take(list(factors), order)]
    axes.errorbar(median[order], names, xerr=np.abs([low, high] - median)[:, order], fmt="o", color=BLUE)
    return figure


@styled
def _plot_flow(state: State) -> Plot:
    cells, viscosity, arrows = (state[f"portrait_{name}"] for name in ("cells", "viscosity", "arrows"))
    if _is_global(state):
        figure = Plot(figsize=(WIDTH, 5.0), layout="constrained")
        axes = _map("Viscosity of the uppermost cells, and surface velocity", cells, figure)
        turned = np.concatenate([cells + np.array([shift, 0]) for shift in (-360, 0, 360)])
        shown = _cells(axes, turned, np.tile(viscosity, 3))
    else:
        places = _finest_places(cells)
        figure = Plot(figsize=(WIDTH, 6.2 if places else 3.6), layout="constrained")
        grid = figure.add_gridspec(1 + bool(places), len(places) or 1, height_ratios=[3, 2][: 1 + bool(places)])
        axes = figure.add_subplot(grid[0, :], xlim=(0, cells[..., 0].max()), ylim=(cells[..., 1].max(), 0))
        shown = _cells(axes, cells, viscosity)
        axes.set(title="Viscosity and flow", xlabel="angle [degree]", ylabel="depth [km]")
        for column, angle in enumerate(places):
            angle = float(np.clip(angle, CLOSE_UP, cells[..., 0].max() - CLOSE_UP))
            close = figure.add_subplot(grid[1, column], title="The mesh at a weak zone", xlabel="angle [degree]")
            close.set(xlim=(angle - CLOSE_UP, angle + CLOSE_UP), ylim=(CLOSE_DEPTH, 0))
            near = ((np.abs(cells[..., 0] - angle) < 2 * CLOSE_UP) & (cells[..., 1] < CLOSE_DEPTH)).any(axis=1)
            _cells(close, cells[near], viscosity[near], line=0.15)
    _key(axes, axes.quiver(*arrows.T, color=INK, width=0.0016), arrows)
    figure.colorbar(shown, ax=figure.axes, label="log10 of viscosity [Pa s]", shrink=0.7)
    return figure


@styled
def _plot_plates(state: State) -> Plot:
    surface, measured = state["portrait_surface"], state["portrait_measured"]
    if _is_global(state):
        figure = Plot(figsize=(WIDTH, 5.0), layout="constrained")
        axes = _map("Plate velocities", state["portrait_cells"], figure)
        weak = state["portrait_cells"][state["portrait_viscosity"] < np.median(state["portrait_viscosity"]) - 1]
        axes.add_collection(PolyCollection(list(weak), facecolors="0.88", rasterized=True))
        style = {"width": 0.0016, "scale": 40 * np.nanquantile(np.hypot(*measured.T), 0.9)}
        axes.quiver(*surface[:, :2].T, *measured.T, color=ORANGE, label="measured", **style)
        _key(axes, axes.quiver(*surface.T, color=BLUE, label="modelled", **style), surface)
    else:
        figure = Plot(figsize=(WIDTH, 3.2), layout="constrained")
        axes = figure.add_subplot(title="Plate velocities", xlabel="angle [degree]", ylabel="forward velocity [mm/yr]")
        axes.plot(surface[:, 0], measured[:, 0], color=ORANGE, linewidth=3, label="measured")
        axes.plot(*surface.T, color=BLUE, label="modelled")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _is_global(state: State) -> bool:
    return state["portrait_surface"].shape[1] == 4


def _map(title: str, cells: np.ndarray, figure: Plot, *place: SubplotSpec) -> Axes:
    names = {"xlabel": "longitude [degree]", "ylabel": "latitude [degree]", "title": title}
    lon, lat = zip(cells.min(axis=(0, 1)), cells.max(axis=(0, 1)), strict=True)
    lon, lat = ((-180, 180), (-80, 80)) if np.ptp(lon) > 355 else (lon, lat)
    return figure.add_subplot(*place, xlim=lon, ylim=lat, aspect=1, **names)


def _cells(axes: Axes, cells: np.ndarray, viscosity: np.ndarray, line: float = 0.05) -> PolyCollection:
    shown = PolyCollection(cells, array=viscosity, cmap="RdYlBu", clim=(18, 24), edgecolors="0.2", linewidths=line)  # type: ignore[arg-type]
    shown.set_rasterized(True)
    axes.add_collection(shown)
    return shown


def _key(axes: Axes, quiver: object, arrows: np.ndarray) -> None:
    speed = float(f"{np.quantile(np.hypot(*arrows[:, 2:].T), 0.95):.1g}")
    axes.quiverkey(quiver, 0.88, 1.03, speed, f"{speed:g} mm/yr", labelpos="E")  # type: ignore[arg-type]


def _finest_places(cells: np.ndarray) -> list[float]:
    """Where the finest cells crowd."""
    widths = np.ptp(cells[..., 0], axis=1)
    finest, found = cells[widths < 1.5 * widths.min(), 0, 0], list[float]()
    least = len(finest) / 10
    while len(finest) > least and len(found) < MOST_CLOSE_UPS:
        counts, edges = np.histogram(finest, np.arange(finest.min(), finest.max() + 2))
        own = np.abs(finest - edges[counts.argmax()]) < 1.5 * CLOSE_UP
        found, finest = [*found, float(np.median(finest[own]))], finest[~own]
    return sorted(found)
