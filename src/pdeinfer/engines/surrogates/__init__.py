"""Surrogates: cheap models that are fitted to any `ForwardModel`, are models themselves, and share one check."""
