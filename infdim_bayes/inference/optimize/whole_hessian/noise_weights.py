"""The likelihood's Gauss-Newton form W, in pieces that weight blocks of the Jacobian's rows one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpstrf

from infdim_bayes.core.models.base import DataOperator
from infdim_bayes.core.models.jacobian_rows import JacobianRows, RowBlock
from infdim_bayes.linalg.blocks import slices
from infdim_bayes.linalg.random import Stream
from infdim_bayes.runtime.checks import Array

LEAST_PIVOT = 1e-12
"""A series' weighted mixing is cut to the rank at which its squares have fallen to this share of the largest."""


@dataclass(frozen=True)
class NoiseWeights:
    """The entries of W within each series of data. Beyond those it has none in the rows that are offered.

    Attributes:
        entries: For each datum, its row of W within its series. One column means that W is diagonal.
        places: The column that stands for each datum.
    """

    entries: Array
    places: np.ndarray

    @staticmethod
    def of(form: DataOperator, size: int, offers: Sequence[JacobianRows]) -> "NoiseWeights | None":
        """Return the weights of the offered rows, or None if the `form` couples one to a datum outside its series.

        Data at the same place in their series are probed together. A product with random data then shows whether
        that has explained the form.
        """
        numbers = np.arange(size)
        offered = np.concatenate([numbers[offer.data.start : offer.data.stop] for offer in offers])
        probe = Stream.SPECTRUM.key().at(1).normal(numbers.astype(np.uint64))
        firsts = numbers.copy()
        for offer in offers:
            if offer.starts is not None:
                firsts[offer.data] = offer.starts[np.searchsorted(offer.starts, offer.data, "right") - 1]
        for places in (np.zeros(size, int), numbers - firsts):
            columns = np.arange(places.max() + 1)
            entries = np.hstack(
                [form(1.0 * (places[:, None] == columns[part])) for part in slices(len(columns))]
            )
            scales = np.sqrt(np.abs(entries[numbers, places]))
            data = probe / np.where(scales > 0, scales, 1.0)
            errors = form(data[:, None])[:, 0]
            for column in columns:
                errors = errors - entries[:, column] * data[np.minimum(numbers - places + column, size - 1)]
            if np.all(np.abs(errors[offered]) <= 1e-7 * scales[offered]):
                return NoiseWeights(entries, places)
        return None

    def whiten(self, block: RowBlock) -> np.ndarray:
        """Return a matrix B in the precision of the block's entries, for which B' B is that block's J' W J."""
        entries, is_diagonal = block.entries, self.entries.shape[1] == 1
        if is_diagonal and block.mixing is None:
            scales = np.sqrt(self.entries[block.rows, 0]) * (block.rows >= 0)
            return entries[scales > 0] * scales[scales > 0, None].astype(entries.dtype)
        mixing = np.eye(block.rows.shape[1]) if block.mixing is None else block.mixing
        mixings, whitened = np.broadcast_to(mixing, (*block.rows.shape, entries.shape[1])), []
        for padded, padded_mixing, terms in zip(block.rows, mixings, entries, strict=True):
            rows, mixing = padded[padded >= 0], padded_mixing[padded >= 0].astype(float)
            weights = self.entries[rows]
            weighted = weights * mixing if is_diagonal else weights[:, self.places[rows]] @ mixing
            whitened.append(_root(mixing.T @ weighted).astype(entries.dtype) @ terms)
        return np.vstack(whitened)


def _root(matrix: Array) -> Array:
    """Return R with as few rows as it can have, for which R' R is this positive semidefinite matrix."""
    triangle, order, rank, _ = dpstrf(matrix, tol=LEAST_PIVOT * matrix.diagonal().max())
    return np.triu(triangle[:rank])[:, np.argsort(order)]
