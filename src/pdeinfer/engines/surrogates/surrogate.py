"""What all surrogates share: a regression for each set of observables, made when it is first asked for."""

from dataclasses import dataclass, field
from typing import Any

from pdeinfer.posterior.model import Constants, Observables, Wrapper, key_of

_KEPT = 16


@dataclass(frozen=True, eq=False)
class Surrogate(Wrapper):
    """Stands in for the solves of `model` where the posterior lies."""

    _regressions: dict[tuple, Any] = field(default_factory=dict, kw_only=True, repr=False)

    def regression(self, observables: Observables, constants: Constants = None) -> Any:
        """Return what `regress` gives. The latest are kept, since a sampler asks the same after every chunk."""
        try:
            return self._regressions[key := key_of(observables, constants)]
        except KeyError:
            for stale in list(self._regressions)[1:-_KEPT]:  # the first is that of the fitted rows
                self._regressions.pop(stale, None)
            return self._regressions.setdefault(key, self.regress(observables, constants))

    def regress(self, observables: Observables, constants: Constants) -> Any:
        """Fit the regressor to true solves for these observables."""
        raise NotImplementedError
