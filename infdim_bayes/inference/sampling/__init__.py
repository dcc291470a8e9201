"""Monte Carlo in function space: the parts of the samplers."""
