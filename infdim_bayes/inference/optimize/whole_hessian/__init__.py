"""The whole Gauss-Newton Hessian as a dense matrix, for models that offer the rows of their Jacobian."""
