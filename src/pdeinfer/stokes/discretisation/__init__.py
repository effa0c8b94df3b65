"""Q_k - P_(k-1) elements: nodes, constraints, cell kernels, and the matrix-free Stokes operator."""
