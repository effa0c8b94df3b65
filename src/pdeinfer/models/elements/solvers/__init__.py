"""Forward, tangent and adjoint solves of the discrete equations."""
