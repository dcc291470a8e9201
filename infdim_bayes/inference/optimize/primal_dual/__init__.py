"""The primal-dual Newton method for a prior with a total variation."""
