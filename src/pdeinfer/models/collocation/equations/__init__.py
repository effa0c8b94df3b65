"""Exact equations, solved for the coefficients of a basis by collocation."""
