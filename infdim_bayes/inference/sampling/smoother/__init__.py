"""The iterative ensemble smoother, which needs forward runs alone."""
