"""Predictions from draws: values, integrals and extremes at any points."""
