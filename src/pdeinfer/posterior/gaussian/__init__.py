"""Gaussian approximations: the MAP point by Gauss-Newton, the Laplace approximation there, and mixtures."""
