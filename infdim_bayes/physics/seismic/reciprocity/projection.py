"""The map from the spectra of a trace's two fields to the spectrum of its sensitivity to each unknown."""

import zlib
from collections.abc import Mapping

import numpy as np
from mpi4py import MPI
from scipy import sparse

from infdim_bayes.extend import ProductSpace
from infdim_bayes.linalg.sparse import home_comm
from infdim_bayes.physics.seismic.reciprocity.products import Sums, add_products
from infdim_bayes.runtime.collectives import require_same
from infdim_bayes.runtime.exchange.halo import Halo
from infdim_bayes.runtime.simd import aligned_zeros


def columns_of(space: ProductSpace, name: str) -> np.ndarray:
    """Return the global number in the space of each of a part's unknowns. The call is collective."""
    own = space.rows[name]
    spans = space.comm.allgather((own.start, own.stop, space.local_size))
    firsts = np.cumsum([0] + [size for *_, size in spans])
    return np.concatenate([first + np.arange(*span[:2]) for first, span in zip(firsts, spans, strict=False)])


class Projection:
    """This multiplies spectra at a rank's points, and sums them onto the parameter's unknowns. It is collective.

    Args:
        kernels: For each inferred part of the medium, the weights of the taped values' products in the sensitivity
            at each point.
        bases: For each of those, the matrix from all its unknowns to the points.

    Attributes:
        scale: The results are to be multiplied by this. It keeps them in the range of single precision.
    """

    def __init__(
        self,
        space: ProductSpace,
        kernels: Mapping[str, sparse.csr_array],
        bases: Mapping[str, sparse.csr_array],
    ) -> None:
        comm, self._owned = space.comm, space.local_size
        weights = sparse.vstack(list(kernels.values()), "csr")
        weights.eliminate_zeros()
        basis = sparse.block_diag([bases[name] for name in kernels], "csr")
        # The parts of one point follow each other, since they read the same spectra.
        sites = np.arange(weights.shape[0]).reshape(len(kernels), -1).T.ravel()
        sites = sites[np.diff(weights.indptr)[sites] > 0]
        weights, basis = weights[sites], basis[sites]
        self.scale = comm.allreduce(np.abs(weights.data).max(initial=0.0), MPI.MAX) or 1.0
        self._kernels = Sums.of(weights / self.scale)

        columns = np.concatenate([columns_of(space, name) for name in kernels])[basis.indices]
        ranges = np.cumsum([0, *comm.allgather(self._owned)])
        is_ghost = (columns < ranges[comm.rank]) | (columns >= ranges[comm.rank + 1])
        ghosts, places = np.unique(columns[is_ghost], return_inverse=True)
        columns -= ranges[comm.rank]
        columns[is_ghost] = self._owned + places
        self._basis = Sums.of(basis)._replace(indices=columns.astype(np.uint32))
        self._halo, self._is_distributed = Halo(home_comm(comm), ranges, ghosts), comm.size > 1

    def require_alike(self, across: MPI.Comm) -> None:
        """Raise `InputError` unless the ranks that exchange fields have the same points in the same order."""
        marks = np.array([zlib.crc32(each.indices.data) for each in (self._kernels, self._basis)])
        require_same(across, "the mesh, and its division among a group's ranks,", marks)

    def __call__(self, sources: np.ndarray, receivers: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Return the spectra by trace, owned unknown and term. The arguments are those of `add_products`."""
        sums = aligned_zeros(len(pairs), self._owned + self._halo.size, sources.shape[2], dtype=np.float32)
        add_products(sources, receivers, pairs, self._kernels, self._basis, sums)
        for each in sums if self._is_distributed else ():
            self._halo.add_to_owners(each[self._owned :], each)
        return sums[:, : self._owned]
