"""The block preconditioner for a vector field u and a pressure p, whose matrix is [[A, G], [D, C]].

It is the lower block triangle, with a V-cycle in the place of A^-1 and the approximation of Cahouet and Chabard
(1988) for the inverse of the Schur complement S = C - D A^-1 G. That is the sum of two inverses:

- For rough pressures, S is a mass matrix divided by the viscosity. The diagonal of D diag(A)^-1 G has that size in
  each row, so the viscosity need not be known.
- For smooth pressures, the flow is Darcy's: a mobility times the pressure's gradient. The mobility is the flow that a
  uniform force drives. This term governs a porous medium, a short time step, and a thin channel or sheet.

Where u is a flux in H(div), A is a mass matrix, and the second term alone serves (Powell and Silvester, 2003).
"""

import numpy as np
from numpy.typing import DTypeLike
from petsc4py import PETSc

from infdim_bayes.linalg.solvers.multigrid.cycle import Cycle
from infdim_bayes.linalg.solvers.multigrid.matrices import Coupling
from infdim_bayes.linalg.solvers.multigrid.panels import Panel, panels_like
from infdim_bayes.linalg.sparse import scale_mat
from infdim_bayes.runtime.checks import Array

MASS_FACTOR = 3.0
"""The mass matrix's term is so many times that diagonal. It gave the fewest iterations for Taylor and Hood's elements,
in open and closed cubes and in a slab. With 2 or 5, they take a tenth more."""


def schur_terms(
    cycle: Cycle,
    diagonal: Array,
    gradient: PETSc.Mat,
    divergence: PETSc.Mat,
    storage: PETSc.Mat,
    is_viscous: bool,
    dtype: DTypeLike,
) -> list[PETSc.Mat]:
    """Return the matrices whose inverses add up to about that of S, given A's `cycle` and `diagonal`, G, D and C."""

    def darcy(mobility: Array) -> PETSc.Mat:
        flow = scale_mat(gradient.copy(), -mobility, 1.0)
        product = divergence.matMult(flow)
        flow.destroy()
        return product

    terms = [darcy(1 / diagonal)]
    if is_viscous:
        mass = terms[0].getDiagonal()
        mass.scale(MASS_FACTOR)
        terms[0].zeroEntries()
        terms[0].setDiagonal(mass)
        force, flow = np.ones((2, len(diagonal), 1), dtype)
        cycle.precondition(force, flow)
        terms.append(darcy(np.maximum(np.abs(flow[:, 0]), 1 / diagonal)))
    for term in terms:
        term.axpy(1.0, storage)
    return terms


class SaddlePoint:
    """This is the matrix with its preconditioner, for panels that have the rows of u and then those of p.

    Args:
        cycle: That of A.
        terms: Those of the `schur_terms`.
        gradient: G.
        divergence: D.
        storage: C.
    """

    def __init__(
        self,
        cycle: Cycle,
        terms: list[Cycle],
        gradient: PETSc.Mat,
        divergence: PETSc.Mat,
        storage: PETSc.Mat,
        dtype: DTypeLike,
    ) -> None:
        self.comm, self._cycle, self._terms = cycle.comm, cycle, terms
        count, pressures = gradient.getLocalSize()
        self._u, self._p = slice(count), slice(count, count + pressures)
        self._gradient, self._divergence, self._storage = (
            Coupling(self.comm, mat, dtype) for mat in (gradient, divergence, storage)
        )

    def multiply(self, panel: Panel, out: Panel) -> None:
        u, p = self._u, self._p
        self._cycle.multiply(panel[u], out[u])
        self._gradient.add_product(panel[p], out[u])
        out[p] = 0.0
        self._divergence.add_product(panel[u], out[p])
        self._storage.add_product(panel[p], out[p])

    def precondition(self, loads: Panel, out: Panel) -> None:
        u, p = self._u, self._p
        self._cycle.precondition(loads[u], out[u])
        remainder, pressures = panels_like(loads[p], 2)
        remainder[:], out[p] = loads[p], 0.0
        self._divergence.add_product(out[u], remainder, -1.0)
        for term in self._terms:
            term.precondition(remainder, pressures)
            out[p] += pressures
