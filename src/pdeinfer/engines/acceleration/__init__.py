"""Sampling on surrogates: which one serves a fit, and how it is trained."""
