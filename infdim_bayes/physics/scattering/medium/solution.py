"""The fields of one frequency in a given medium, and the derivatives of their readings by reciprocity.

With c the diagonal that the contrast adds, the matrix is A = A0 - diag(c). Let the columns of U0 and V0 be the incident
fields of the sources and the receivers, and U = U0 + A^-1 c U0 and V their total fields. A is symmetric, so

    the readings are U' diag(c) V0,   and they change by U' diag(dc) V.

One factorisation and one solve for each independent field thus give the whole Jacobian, which is never formed.
"""

from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from infdim_bayes.errors import SolveError
from infdim_bayes.extend import Counts
from infdim_bayes.physics.scattering.antennas import Antennas, Complex
from infdim_bayes.physics.scattering.medium.grid import Grid, IncidentFields, Quadrature


class Waves:
    """What the solutions of one frequency share.

    Attributes:
        nodes: Those of the grid that the medium touches. Fields and diagonals are held at these alone.
        moments: The matrix that takes the contrast's unknowns to the diagonal c.
    """

    def __init__(self, grid: Grid, quadrature: Quadrature, sources: Antennas, receivers: Antennas) -> None:
        moments = grid.moments(quadrature)
        self.nodes = np.flatnonzero(np.diff(moments.indptr))
        self.moments = grid.wavenumber**2 * moments[self.nodes]
        self.free_space = grid.free_space()
        self.sources, self.receivers = (
            IncidentFields.of(each, grid.wavenumber, grid.places[self.nodes]) for each in (sources, receivers)
        )

    def by_antennas(self, readings: Complex) -> Complex:
        """Return the readings by source and receiver, for those between the independent fields."""
        return self.sources.mixing @ readings @ self.receivers.mixing.T


class MediumSolution:
    """The factorisation and the total fields for one `diagonal` c.

    Attributes:
        data: The scattered field, by source and receiver.
    """

    def __init__(self, waves: Waves, diagonal: Complex, counts: Counts) -> None:
        self.waves, self._diagonal, self._counts = waves, diagonal[:, None], counts
        shape = waves.free_space.shape
        matrix = waves.free_space - scipy.sparse.csc_array((diagonal, (waves.nodes, waves.nodes)), shape)
        counts.factorizations += 1
        try:
            self._factors = splu(matrix, "MMD_AT_PLUS_A", 0.01, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise SolveError(f"the Helmholtz equation cannot be solved in this medium: {error}") from error
        self._of_sources = self._total(waves.sources)
        self.data = waves.by_antennas((self._diagonal * self._of_sources).T @ waves.receivers.basis)

    def _solve(self, loads: Complex) -> Complex:
        whole = np.zeros((self._factors.shape[0], loads.shape[1]), complex, order="F")
        whole[self.waves.nodes] = loads
        self._counts.solves += loads.shape[1]
        return np.ascontiguousarray(self._factors.solve(whole)[self.waves.nodes])

    def _total(self, incident: IncidentFields) -> Complex:
        return incident.basis + self._solve(self._diagonal * incident.basis)

    @cached_property
    def _of_receivers(self) -> Complex:
        return self._total(self.waves.receivers)

    def tangent(self, change: Complex) -> Complex:
        """Return the change of the data, for one of the diagonal."""
        return self.waves.by_antennas((change[:, None] * self._of_sources).T @ self._of_receivers)

    def adjoints(self, weights: Complex) -> Complex:
        """Return the adjoint field of each of the sources' fields, for the sum of the weights times the data."""
        return self._of_receivers @ (self.waves.receivers.mixing.T @ weights.T @ self.waves.sources.mixing)

    def gradient(self, adjoints: Complex) -> Complex:
        """Return the derivative of that sum in the diagonal."""
        return np.einsum("ns,ns->n", self._of_sources, adjoints)

    def hessian(self, adjoints: Complex, change: Complex) -> Complex:
        """Return the change of that derivative, for one of the diagonal."""
        of_sources, of_adjoints = (
            self._solve(change[:, None] * each) for each in (self._of_sources, adjoints)
        )
        return np.einsum("ns,ns->n", of_sources, adjoints) + self.gradient(of_adjoints)
