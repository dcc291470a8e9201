"""Algebraic multigrid on several right-hand sides at once, with PETSc's hierarchy and kernels in Numba."""
