"""Block preconditioners, geometric multigrid, and the linear and nonlinear solvers that use them."""
