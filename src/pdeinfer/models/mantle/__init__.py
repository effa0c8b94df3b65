"""Instantaneous mantle flow as a forward model: a section along a great circle, or the whole shell."""
