"""Linear algebra without JAX: vector kernels, direct factors, orderings, Krylov methods and their parallel parts."""
