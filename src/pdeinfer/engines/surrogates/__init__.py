"""Inference where a solve takes seconds: the mode and its Gaussian on the model, and sampling on an emulator."""

from pdeinfer.engines.surrogates.study import fit

__all__ = ["fit"]
