"""Whether to factor a matrix or to iterate, by the time that each would take and the memory that there is."""

from math import inf
from typing import NamedTuple

from infdim_bayes.linalg.solvers.multigrid.systems import Split
from infdim_bayes.linalg.sparse import SparseMatrix
from infdim_bayes.runtime.memory.limits import memory_of

ALWAYS_FACTORED = 10_000
"""Up to so many unknowns nothing is estimated: a factorisation takes a fraction of a second."""

PER_OPERATION, PER_FACTOR_ENTRY = 0.025, 1.0
PER_SETUP_ENTRY, PER_SOLVE_ENTRY = 200.0, {"scalar": 40.0, "system": 70.0}
"""These are nanoseconds: for an operation of a factorisation and an entry of its factor in a solve; and for an entry
of the matrix in multigrid's set-up and solve. They were measured on unit cubes, and only their ratios matter."""
USUAL_RATE = {"scalar": 1.5, "system": 5.0}
"""Those solves took about so many iterations for each digit."""
PIVOTING = 2.5
"""MUMPS, which factors saddle points, was measured to take so many times as long."""
MARGIN = 2.0
"""Multigrid must promise to be so many times faster, by judgement, since its speed depends on the coefficients."""
MEMORY_SHARE = 0.2
"""One factorisation may take this share of the memory. A line search holds two, each beside its workspace."""


class Outlook(NamedTuple):
    """This says whether a matrix's factors `fit` in memory, and whether they would be the `faster` method.

    They are faster in any case if multigrid takes more than `max_rate` iterations for each digit.
    """

    fit: bool
    faster: bool
    max_rate: float = inf


def outlook_of(matrix: SparseMatrix, split: Split, *, symmetric: bool, solves: int) -> Outlook:
    """Return the outlook for a matrix with these fields, if each factorisation serves so many `solves`. Collective."""
    space = matrix.rows
    if space.size <= ALWAYS_FACTORED or (elements := space.discretization) is None:
        return Outlook(fit=True, faster=True)
    entries, operations = elements.factor_size
    triangles = 1 if symmetric else 2
    direct = triangles * PER_OPERATION * operations + solves * PER_FACTOR_ENTRY * entries
    direct *= PIVOTING if split.second else 1.0
    kind = "system" if elements.fields[-1].components.stop > 1 else "scalar"
    nonzeros = matrix.mat.getInfo(matrix.mat.InfoType.GLOBAL_SUM)["nz_used"]
    setup, iterating = nonzeros * triangles * PER_SETUP_ENTRY, nonzeros * solves * PER_SOLVE_ENTRY[kind]
    faster = direct <= MARGIN * (setup + iterating)
    memory = memory_of(space.groups.world_of(space.comm)) / space.groups.count
    if 8 * triangles * entries > MEMORY_SHARE * memory:
        return Outlook(fit=False, faster=faster)
    return Outlook(fit=True, faster=faster, max_rate=USUAL_RATE[kind] * (direct - setup) / iterating)
