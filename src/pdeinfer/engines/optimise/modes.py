"""Every mode that holds real mass, with the Laplace approximation at each."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from pdeinfer.engines.execution.run import Run
from pdeinfer.engines.optimise.landscape import Landscape
from pdeinfer.engines.optimise.scan import MOST_SCANNED, NEGLIGIBLE, TIME_RAN_OUT, Scan
from pdeinfer.engines.optimise.search import is_scanned, searched
from pdeinfer.errors import InferenceError
from pdeinfer.posterior.checks import Check
from pdeinfer.posterior.gaussian.low_rank import Gaussian, laplace
from pdeinfer.posterior.gaussian.mixture import Mixture
from pdeinfer.posterior.gaussian.mode import Mode, find_mode
from pdeinfer.posterior.model import Cost, Observable
from pdeinfer.posterior.outputs import probe_points
from pdeinfer.posterior.posterior import Posterior
from pdeinfer.problem.settings import EngineSettings

_CHEAP_WORK = 1e9  # rows * latents * the smaller of them: the cost of one Gauss-Newton step
_REAL = np.log(100.0)  # in log evidence, below the highest
_LATE_RANK = 12  # of a Gaussian whose every direction takes solves, once the time is up
_MOST_BATCHES = 12
_IN_VAIN = 4  # so many of a scan's rivals in a row, all without mass, stand for the lighter ones too
_STRETCHES, _JOLT = (3.0, 1.0, 2.0, 1.0), 0.5


def first_mode(
    posterior: Posterior,
    settings: EngineSettings,
    run: Run,
    start: np.ndarray | None = None,
    *,
    rough: bool = False,
    **how: Any,
) -> Mode:
    """Return the mode that one descent finds. A `rough` one is only the start of the search on a finer mesh."""
    run.progress("finding the mode" + " on a coarser mesh" * rough, None)
    how.setdefault("method", settings.optimiser)
    return find_mode(
        posterior,
        start,
        tolerance=0.1 if rough else 1e-4,
        iterations=settings.iterations or 300,
        stop=lambda: run.out_of_time,
        **how,
    )


def gaussian_at(posterior: Posterior, settings: EngineSettings, run: Run, mode: Mode) -> Gaussian:
    """Return the Laplace approximation that the settings ask for."""
    run.progress("Laplace approximation", None)
    traits = posterior.model.traits
    hurried = traits.cost == Cost.SECONDS and not traits.emulated and run.out_of_time
    return laplace(
        posterior, mode, _LATE_RANK if hurried else settings.rank, settings.hessian, stop=lambda: run.out_of_time
    )


def mode_note(mode: Mode) -> Check:
    """Return whether the descent converged."""
    detail = f"{'converged' if mode.converged else 'not converged'} after {mode.iterations} iterations"
    return Check("mode", mode.converged, detail, "Raise `iterations` under [engine], or --max-time.", "note")


def mode_details(mode: Mode) -> dict[str, float]:
    """Return the figures of the descent that a result stores."""
    return {"iterations": mode.iterations, "hessian_products": mode.products, "log_density": -float(mode.potential)}


class Modes:
    """The mode of one descent, and after `search` all the others. Each engine starts from here."""

    def __init__(
        self, posterior: Posterior, settings: EngineSettings, run: Run, start: np.ndarray | None = None
    ) -> None:
        self.posterior = posterior
        self.settings = settings
        self.run = run
        self.checks: list[Check] = []  # of the search
        self._gaussians: dict[Mode, Gaussian] = {}
        self._searched = False
        if start is None and posterior.model.traits.start is None and settings.hessian != "bfgs":
            start = run.start  # BFGS learns its Hessian on the way, and so must come from afar
        try:
            self._found = [first_mode(posterior, settings, run, start)]
        except InferenceError:  # the solve fails at the priors' medians, but perhaps not everywhere
            self._found = []
            if not is_scanned(posterior, settings) or not self.search()._found:
                raise

    @property
    def best(self) -> Mode:
        """The mode of the highest density."""
        return min(self._found, key=lambda mode: mode.potential)

    @property
    def mixture(self) -> Mixture:
        """The Gaussians of the modes that have any mass, the heaviest first."""
        gaussians = sorted(map(self.gaussian, self._found), key=lambda gaussian: -gaussian.log_evidence)
        return Mixture.by_evidence([g for g in gaussians if not g.log_evidence < self._evidence - NEGLIGIBLE])

    @property
    def is_cheap(self) -> bool:
        """Whether a search is worth making before it is known to be needed."""
        rows, size = len(self.posterior.noise.observed), self.posterior.size
        return size <= 4000 and rows * size * min(rows, size) <= _CHEAP_WORK

    def gaussian(self, mode: Mode) -> Gaussian:
        """Return the Laplace approximation at one of the modes."""
        if mode not in self._gaussians:
            self._gaussians[mode] = gaussian_at(self.posterior, self.settings, self.run, mode)
        return self._gaussians[mode]

    def search(self) -> "Modes":
        """Look for the other modes, once: by a scan in few latents, and by restarts in many."""
        posterior = self.posterior
        wanted = self.settings.restarts and posterior.model.size and len(posterior.noise.observed)
        if self._searched or not wanted or posterior.model.traits.near_fit_only:
            return self
        self._searched = True
        search = self.run.search
        if not is_scanned(posterior, self.settings):
            self._restart()
            self.checks = [search.check] if search and not search.check.passed else self.checks
        elif search := search or searched(posterior, self.settings, self.run)[1].search:
            self._add_in_turn(search.starts)
            self.checks = [search.check]
        if self.run.out_of_time:
            self.checks = [TIME_RAN_OUT]
        return self

    def checks_of_one_peak(self, peak: np.ndarray) -> list[Check]:
        """Return the checks of an approximation about `peak`, whose weights are blind to other modes."""
        mixture = self.search().mixture
        elsewhere = 1 - mixture.shares[np.argmin([np.sum(g.whiten(peak) ** 2) for g in mixture.gaussians])]
        detail = f"other modes hold {elsewhere:.1%} of the mass (limit 1%)"
        advice = 'Use engine = "auto", which weighs all modes.'
        return self.checks if elsewhere < 0.01 else [Check("other modes", False, detail, advice)]

    @property
    def _evidence(self) -> float:
        return max(self.gaussian(mode).log_evidence for mode in self._found)

    def _add(self, start: np.ndarray) -> float | None:
        """Returns the log evidence of the mode that `start` leads to, less the highest; None unless it is new."""
        posterior, start = self.posterior, start[: self.posterior.model.size]

        def is_new(latent: np.ndarray, potential: float) -> bool:
            near = (mode for mode in self._found if potential > mode.potential - 2)
            return all(np.sum(self.gaussian(mode).whiten(latent) ** 2) > 4 for mode in near)

        # A rival fits about as well as the best mode, and so has its noise, unless that one is false.
        noises = [np.zeros(posterior.noise.size), *([posterior.split(self.best.latent)[1]] if self._found else [])]
        predicted = posterior.predict(start[None])[0]
        potentials = [posterior.misfit_and_slopes(predicted, z)[0] + (z @ z + start @ start) / 2 for z in noises]
        start = np.append(start, noises[np.argmin(potentials)])
        with suppress(InferenceError):
            if posterior.model.traits.overparameterised:  # a mode has countless copies, so one is kept
                self._found.append(first_mode(posterior, self.settings, self.run, start))
                self._found = [self.best]
            elif is_new(start, min(potentials)):
                mode = first_mode(posterior, self.settings, self.run, start)
                if not is_new(mode.latent, mode.potential):
                    return None
                evidence = self.gaussian(mode).log_evidence
                self._found.append(mode)
                return evidence - self._evidence
        return None

    def _add_in_turn(self, starts: list[np.ndarray]) -> None:
        in_vain = 0
        for start in starts:
            if in_vain == _IN_VAIN or (self._found and self.run.out_of_time):
                break
            if (evidence := self._add(start)) is not None:
                in_vain = 0 if evidence > -NEGLIGIBLE else in_vain + 1

    def _restart(self) -> None:
        """Descents from prior draws, for as long as they turn up modes of real mass."""
        posterior, count, traits = self.posterior, self.settings.restarts, self.posterior.model.traits
        if traits.overparameterised:
            lower = [
                mode for mode in self._descents(self._prior_draws(0)) if mode.potential < self.best.potential - 0.5
            ]
            self._add_in_turn([mode.latent for mode in sorted(lower, key=lambda mode: mode.potential)[:1]])
            return
        if 0 < (scalars := posterior.unknowns.size) <= MOST_SCANNED:
            held = self.best.latent[scalars : posterior.model.size]
            others = Scan(Landscape(posterior.rough, self.run, held), effort=count / 16).heaviest()[:count]
            self._descend_from([np.append(basin.point, held) for basin in others if not self._is_known(basin.point)])
        for batch in range(1, _MOST_BATCHES + 1):
            new = self._descend_from(self._prior_draws(batch - 1))
            doubt = Landscape(posterior, self.run).doubt_in(self.best.local.linear.value)
            # A free field that is seen through a nonlinear expression may take any of its roots in each region.
            if branches := traits.cost == Cost.FORMULA and traits.linear:
                self._search_neighbours()
            if (complete := branches or (not new and (doubt < 2 or batch >= 4))) or self.run.out_of_time:
                break
        detail = f"descents from {batch * count} prior draws" + " still led to new modes" * (not complete)
        self.checks = [Check("other modes", complete, detail, "Narrow the priors, or raise `restarts` under [engine].")]

    def _is_known(self, scalars: np.ndarray) -> bool:
        gaussian = self.gaussian(self.best)
        return bool(np.all((scalars - gaussian.mean[: len(scalars)]) ** 2 < gaussian.variance(slice(len(scalars)))))

    def _search_neighbours(self) -> None:
        """Prior draws miss the heaviest of so many modes, but it has neighbours that differ in one region."""
        searched: list[Gaussian] = []
        while len(searched) < _MOST_BATCHES and not self.run.out_of_time:
            gaussians = self.mixture.gaussians
            best = next((gaussian for gaussian in gaussians if gaussian not in searched), None)
            if best is None or not best.log_evidence > gaussians[0].log_evidence - _REAL:
                break
            searched.append(best)
            count = self.settings.restarts * (3 if len(self._found) > 1 and best is gaussians[0] else 1)
            latent = self.posterior.split(best.mean)[0]
            jolts = _JOLT * self.run.rng(42, len(searched)).standard_normal((count, len(latent)))
            # Half of them are stretched, since descents favour the roots nearest to the prior's mean.
            stretched = np.outer(np.resize(_STRETCHES, count), latent)
            starts = list(stretched + jolts)
            if (share := self._size_of(latent[None]) / self._size_of(jolts / _JOLT)) < 0.5:
                starts += list(stretched + share * jolts)  # the prior's own jolts would swamp so small a field
            self._descend_from(starts)

    def _size_of(self, latents: np.ndarray) -> np.floating:
        """How far these fields lie from the prior's mean."""
        model, statement = self.posterior.model, self.posterior.statement
        probes = [Observable(field.expression, probe_points(statement)) for field in statement.fields]
        return np.std(model.observe(latents, probes) - model.observe(0 * latents[:1], probes))

    def _prior_draws(self, batch: int) -> list[np.ndarray]:
        """In mirrored pairs, which find the twin of a symmetric mode."""
        count = self.settings.restarts
        half = self.run.rng(34, *[batch][:batch]).standard_normal(((count + 1) // 2, self.posterior.model.size))
        return [*half, *-half][:count]

    def _descend_from(self, starts: list[np.ndarray]) -> bool:
        """Returns whether they led to a new mode of real mass."""
        evidence = [self._add(mode.latent) for mode in self._descents(starts)]
        return any(each is not None and each > -_REAL for each in evidence)

    def _descents(self, starts: list[np.ndarray]) -> list[Mode]:
        """Loose ones on the rough model, moved by its error at the best mode. Those far below that are dropped."""
        known = twin = self.best
        rough, slack, modes = self.posterior, 3 * NEGLIGIBLE, []
        if starts and rough.coarse is not None:
            with suppress(InferenceError):
                twin = find_mode(rough.rough, known.latent, fit_noise=False)
                rough = rough.rough
                slack += 4 * abs(rough.log_density(known.latent[None])[0] + known.potential)
        descend = partial(find_mode, rough, anneal=True, fit_noise=False, tolerance=0.1, iterations=100)
        for start in takewhile(lambda _: not self.run.out_of_time, starts):
            self.run.progress("looking for other modes", None)
            with suppress(InferenceError):
                modes.append(descend(np.append(start, rough.split(known.latent)[1]), stop=lambda: self.run.out_of_time))
        kept = [mode for mode in modes if mode.potential < twin.potential + slack]
        return [replace(mode, latent=mode.latent + known.latent - twin.latent) for mode in kept]
