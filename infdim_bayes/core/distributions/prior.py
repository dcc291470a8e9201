"""The form in which inference sees a prior: a Gaussian with a factored covariance, and a transform."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import singledispatch
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy.sparse
from mpi4py import MPI

from infdim_bayes.core.distributions.combinations import Combinations
from infdim_bayes.core.distributions.gaussian import GaussianMeasure
from infdim_bayes.linalg.blocks import SLICE_WIDTH, Block, Operator, Space, slices
from infdim_bayes.linalg.random import Key, Stream
from infdim_bayes.linalg.solvers.tolerance import solve_tolerance
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import global_numbers
from infdim_bayes.runtime.groups import SINGLE_GROUP
from infdim_bayes.runtime.progress import Progress


@singledispatch
def volumes_of(space: Space) -> Array:
    """Return the weight of each owned row in a mean over the space. The layer of finite elements registers its own."""
    if not space.has_parts:
        return np.ones(space.local_size)
    return space.join({name: Block(part, volumes_of(part)) for name, part in space.parts.items()}).array[:, 0]


class Prior(GaussianMeasure):
    """A Gaussian with the covariance K M K', or an entrywise transform of one.

    Inference works in the whitened coordinate z, with x = center + K M z. There the prior's cost is z'Mz / 2,
    and neither the precision nor the inverse of M is needed.

    A subclass gives K by `root`, `root_transpose` and `whiten`. M is the identity, unless it overrides both `mass` and
    `white_noise`. `check_prior` tests that these agree. All ranks call the methods together.

    Args:
        center: The mean of x, as one primal vector of the parameter's space.
        transform: The map from x to the parameter. By default they are the same.

    Attributes:
        arguments: What describes the prior in reports.
        earlier_default: The argument that gives the covariance which earlier releases built by default, if this
            one's differs.
    """

    arguments: Mapping[str, Any] = MappingProxyType({})
    earlier_default: str | None = None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={_brief(v)}' for name, v in self.arguments.items())})"
        )

    @abstractmethod
    def root(self, loads: Block) -> Block:
        """Apply K, which takes dual whitened vectors to primal shifts of x. It is square.

        Args:
            loads: Dual vectors of the prior's space.

        Returns:
            As many primal vectors.
        """

    @abstractmethod
    def root_transpose(self, gradients: Block) -> Block:
        """Apply K', which takes dual vectors of x to primal whitened vectors.

        Args:
            gradients: Dual vectors of the prior's space.

        Returns:
            As many primal vectors.
        """

    @abstractmethod
    def whiten(self, shifts: Block) -> Block:
        """Apply the inverse of K M to primal vectors, in the least-squares sense if the covariance is singular.

        Args:
            shifts: Changes of x.

        Returns:
            The primal whitened vectors that give them.
        """

    def mass(self, whitened: Block) -> Block:
        """Apply M, the inner product of whitened vectors, which takes primal vectors to dual ones."""
        return Block(self.space, whitened.expect(self.space, dual=False), dual=True)

    def white_noise(self, key: Key, numbers: range) -> Block:
        """Return the dual vectors with these numbers from a Gaussian with covariance M, the same on any ranks."""
        return key.normal_block(self.space, self.space.labels, numbers)

    def compute_variances(self) -> Array:
        """Return this rank's rows of the covariance's diagonal.

        By default each unknown costs one product with K', so a prior on a large space should override this.
        """
        return self.variances_by_solves(None, np.arange(self.space.local_size))

    def variances_by_solves(
        self,
        combinations: Combinations | None,
        rows: np.ndarray,
        whitened_root: Operator = lambda block: block,
    ) -> Array:
        """Return exact variances, as the squared lengths of rows of the covariance's square root.

        Args:
            combinations: The linear functionals. By default they are the unknowns themselves.
            rows: Those of this rank that are wanted.
            whitened_root: The symmetric square root of the covariance of z, for a Gaussian other than the prior.
        """
        comm = combinations.comm if combinations else self.space.comm
        count = combinations.count if combinations else self.space.local_size
        numbers, variances = global_numbers(comm, len(rows)), np.empty(len(rows))
        for part in slices(comm.allreduce(len(rows))):
            mine = (part.start <= numbers) & (numbers < part.stop)
            units = np.zeros((count, part.stop - part.start), order="F")
            units[rows[mine], numbers[mine] - part.start] = 1.0
            duals = combinations.transpose(units) if combinations else Block(self.space, units, dual=True)
            roots = whitened_root(self.root_transpose(duals))
            variances[mine] = roots.pair_columns(self.mass(roots))[numbers[mine] - part.start]
        return variances

    @property
    def support_dimension(self) -> int:
        """The rank of the covariance. A prior whose K is singular must override this."""
        return self.space.size

    def untransformed(self) -> "Prior":
        return self

    def volumes(self) -> Array:
        """Return each unknown's weight in a mean over the mesh, up to a factor. An array's entries count alike."""
        return volumes_of(self.space)

    @property
    def exact_variances(self) -> Array:
        """The `variances` to nearly all digits, for a subtraction. They are used only without a `variance_error`."""
        return self.variances

    def variances_of(self, part: str, weights: scipy.sparse.csr_array) -> Array:
        """Return the `exact_variances` of `Combinations` of several unknowns of a field. Collective."""
        return self.variances_by_solves(Combinations(self.space, part, weights), np.arange(weights.shape[0]))

    def has_coordinate_of(self, other: "Prior") -> bool:
        """Return whether a start from the other prior should keep its whitened coordinate, and not its field."""
        return self == other

    def whitened_start(self, parameter: Block) -> Block:
        """Return the whitened point from which a search starts, if it is told to start at this parameter."""
        return self.whiten(self.coordinate(parameter, "start") - self.center)

    def balanced(self, whitened: Block) -> Block:
        """Apply the first inverse Hessian of L-BFGS, up to a factor, where nothing is known of the model's.

        It is symmetric and positive in M, and by default the identity. A prior that is far wider than what its data
        leave may shrink the steps of its part to those that suit the others. No minimum depends on it.
        """
        return whitened

    def cheap_noise(self, key: Key, numbers: range) -> Block:
        """Return noise with the covariance M. It need not be Gaussian, so long as its tails are no heavier."""
        return self.white_noise(key, numbers)

    def estimate_variances(
        self,
        colour: Operator,
        rtol: float | None = None,
        *,
        error: float,
        read: Callable[[Block], Array] = lambda block: block.array,
    ) -> Array:
        """Return the mean squares of `read`(K `colour`(noise)): unbiased, and with that relative standard `error`.

        A solve's error goes with the largest variance. So without `rtol`, the first draws are accurate, and show
        how rough the others may be beside the smallest.
        """
        comm, count = self.space.comm, int(np.ceil(2 / error**2))
        sums = np.zeros(len(read(self.center)))
        groups = self.space.groups if self.space.groups.are_synchronised else SINGLE_GROUP
        report = Progress(groups.world_of(comm), "Variance", self.space.size > 50_000)
        with report, self.space.recycling_memory():
            first = min(16 * groups.count, count)
            later = slices(count - first, SLICE_WIDTH * groups.count)
            for part in [slice(first), *(slice(first + each.start, first + each.stop) for each in later)]:
                numbers = range(count)[part]
                with solve_tolerance(rtol or 1e-10), groups.independently():
                    noise = self.cheap_noise(Stream.VARIANCES.key(), numbers[groups.portion(len(numbers))])
                    shifts = read(self.root(colour(noise)))
                sums += groups.summed(np.einsum("ij,ij->i", shifts, shifts))
                if rtol is None:
                    least = comm.allreduce(sums.min(initial=np.inf), MPI.MIN)
                    most = comm.allreduce(sums.max(initial=0), MPI.MAX)
                    rtol = float(np.clip(error * np.sqrt(least / most), 1e-10, error / 50))
                report.count(part.stop, count, "draws")
        return sums / count

    def shift(self, whitened: Block) -> Block:
        """Return x - center = K M z, for whitened vectors z."""
        return self.root(self.mass(whitened))

    def norm(self, whitened: Block) -> float:
        """Return the length of one whitened vector, in prior standard deviations."""
        return float(np.sqrt(whitened.pair(self.mass(whitened)).item()))

    def fluctuations(self, key: Key, numbers: range) -> Block:
        return self.root(self.white_noise(key, numbers))


class Uncorrelated(Prior):
    """Independent rows with a column of standard deviations, which may be zero."""

    def __init__(self, center: Block, std: Array) -> None:
        self._std = std
        super().__init__(center)

    def root(self, loads: Block) -> Block:
        return Block(self.space, self._std * loads.expect(self.space, dual=True))

    def root_transpose(self, gradients: Block) -> Block:
        return self.root(gradients)

    def whiten(self, shifts: Block) -> Block:
        return shifts * np.divide(1.0, self._std, out=np.zeros_like(self._std), where=self._std > 0)

    @property
    def support_dimension(self) -> int:
        return int(self.space.comm.allreduce(np.count_nonzero(self._std)))

    def compute_variances(self) -> Array:
        return self._std[:, 0] ** 2


def _brief(value: object) -> str:
    """Return a short text for an argument of a prior."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, Real):
        return f"{float(value):.6g}"
    if isinstance(value, Prior | str) or value is None:
        return repr(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name!r}: {_brief(each)}' for name, each in value.items())}}}"
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join([*map(_brief, value[:3]), *['...'] * (len(value) > 3)])}]"
    return "<field>"
