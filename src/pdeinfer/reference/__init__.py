"""Reference cells with their polynomials and quadrature rules, for every part that works on a mesh."""
