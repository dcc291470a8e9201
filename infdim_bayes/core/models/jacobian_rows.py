"""How a model offers all rows of its Jacobian, where together they cost far less than an adjoint solve each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from infdim_bayes.linalg.blocks import Block, Space
from infdim_bayes.runtime.groups import Groups


@dataclass(frozen=True)
class RowBlock:
    """Some rows of J, in series of equal length such as the samples of traces. Series i is `mixing[i] @ entries[i]`.

    Attributes:
        rows: The numbers of the data, of shape (series, samples). A negative one pads a short series, and is ignored.
        entries: An array of shape (series, terms, columns), in single or double precision. Its columns are this rank's
            owned rows of the space, so that each of its vectors is a dual one. It may be overwritten.
        mixing: An array of shape (series, samples, terms), or (samples, terms) for all series. Without it, the terms
            are the samples. The sums cost in proportion to the rank of the weighted `mixing`, not to the samples.
    """

    rows: np.ndarray
    entries: np.ndarray
    mixing: np.ndarray | None = None


@dataclass(frozen=True)
class RowCosts:
    """What `JacobianRows` take, as worked out from sizes. It is the same on every rank.

    Times are summed over all ranks and groups. They are in seconds of a core that multiplies matrices at 100 GFLOP/s in
    single precision.

    Attributes:
        setup: The time before the first row, such as that of a solve for each receiver.
        rows: The further time for all rows.
        product: The time of one product with J' J by tangent and adjoint solves.
        terms: The number of rows that the blocks amount to: the sum of their series times their terms, or samples
            if those are fewer.
        memory: The least number of bytes that `blocks` needs on a rank.
    """

    setup: float
    rows: float
    product: float
    terms: int
    memory: float = 0.0


class JacobianRows(ABC):
    """The rows of a `Linearization`'s Jacobian, as a stream. Nothing is computed until `blocks` is called.

    Attributes:
        space: That of the map's parameter.
        data: The numbers of the data whose rows these are, over all groups.
        costs: What they take.
        starts: If each series is a run of consecutive data, the first of each, ascending, over all groups.
            The noise may then be correlated within a series.
    """

    space: Space
    data: range
    costs: RowCosts
    starts: np.ndarray | None = None

    @abstractmethod
    def blocks(self, groups: Groups, stride: int, memory: float) -> Iterator[RowBlock]:
        """Yield the rows, a few hundred or thousand at a time. All ranks of all `groups` call this together.

        Args:
            groups: Those that share the work. One of them yields each row, and their numbers of blocks may differ.
                The ranks of one group yield the same rows, each with its own columns.
            stride: Only one series in so many is wanted, spread evenly over sources and receivers.
            memory: The bytes that a rank may take, which are at least those of the `costs`.

        Returns:
            The blocks. Rows that vanish may be left out.
        """

    def pull(self, duals: Block) -> Block:
        """Take dual vectors of `space` to those of the map that offers the rows. Only wrappers override this."""
        return duals


class WrappedRows(JacobianRows):
    """The rows of an inner map, whose data begin at an `offset`, and whose dual vectors a wrapper has to `pull`."""

    def __init__(
        self, inner: JacobianRows, offset: int = 0, pull: Callable[[Block], Block] = lambda duals: duals
    ) -> None:
        self._inner, self._offset, self._pull = inner, offset, pull
        self.space, self.costs = inner.space, inner.costs
        self.data = range(inner.data.start + offset, inner.data.stop + offset)
        self.starts = None if inner.starts is None else inner.starts + offset

    def blocks(self, groups: Groups, stride: int, memory: float) -> Iterator[RowBlock]:
        for block in self._inner.blocks(groups, stride, memory):
            yield replace(block, rows=np.where(block.rows < 0, -1, block.rows + self._offset))

    def pull(self, duals: Block) -> Block:
        return self._pull(self._inner.pull(duals))
