"""Scalar expression trees, their calculus, and their values at points. Knows neither units nor files."""
