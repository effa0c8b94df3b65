"""From a weak form to residuals and matrices: function spaces, quadrature, time steps and assembly."""
