"""What solvers may know of the finite elements behind a space's unknowns."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import scipy.sparse

from infdim_bayes.runtime.checks import Array


class Field(NamedTuple):
    """This is one scalar or vector field among the unknowns.

    Attributes:
        kind: Its element is "continuous" and holds those of degree 1, is a "flux" in H(div), is "discontinuous", is
            "uniform" in space, or is of some "other" kind.
        components: Their numbers. A flux has one.
        is_vector: Whether its values are vectors in the mesh's space.
    """

    kind: Literal["continuous", "flux", "discontinuous", "uniform", "other"]
    components: range
    is_vector: bool


class VertexSpace(NamedTuple):
    """This is the subspace of degree 1 in some continuous fields. Its unknowns go by vertex, then by component.

    Attributes:
        rows: The owned row of each owned vertex and component.
        interpolation: The owned rows of the matrix that takes it into the whole space, unless they are the same.
        smooth_modes: Columns with the constants of each component, and the rotations of each vector.
        dimension: That of the cells.
    """

    rows: np.ndarray
    interpolation: scipy.sparse.csr_array | None
    smooth_modes: Array
    dimension: int


class FactorSize(NamedTuple):
    """This is an estimate for a Cholesky factor: its entries, and the operations to compute them."""

    entries: float
    operations: float


class Discretization(Protocol):
    """This describes the unknowns of one or more fields on a mesh. All of it is collective."""

    @property
    def fields(self) -> list[Field]:
        """Return the fields, in the order of their components."""

    @property
    def components(self) -> np.ndarray:
        """Return the number of each owned unknown's component."""

    @property
    def factor_size(self) -> FactorSize:
        """Return the size of a factor by nested dissection, within a factor of about 2, on any number of ranks."""

    def vertex_space(self, fields: Sequence[Field]) -> VertexSpace:
        """Return the subspace of degree 1 in these continuous fields."""
