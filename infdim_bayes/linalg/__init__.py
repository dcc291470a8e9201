"""Blocks of vectors, sparse operators, linear solvers, eigensolvers and random keys."""
