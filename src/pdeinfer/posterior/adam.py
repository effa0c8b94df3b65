"""The Adam optimiser (Kingma and Ba 2015), for NumPy's arrays and JAX's alike."""

from typing import NamedTuple

from pdeinfer.posterior.model import Array

_MEAN_DECAY = 0.9


class Adam(NamedTuple):
    """The running moments of the gradient. Start them at zero."""

    mean: Array
    square: Array
    steps: Array

    def step(self, gradient: Array, *, decay: float = 0.999, epsilon: float = 1e-8) -> tuple["Adam", Array]:
        """The next state, and the change to subtract from the parameters at a learning rate of 1."""
        steps = self.steps + 1
        mean = self.mean + (1 - _MEAN_DECAY) * (gradient - self.mean)
        square = self.square + (1 - decay) * (gradient**2 - self.square)
        change = mean / (1 - _MEAN_DECAY**steps) / ((square / (1 - decay**steps)) ** 0.5 + epsilon)
        return Adam(mean, square, steps), change
