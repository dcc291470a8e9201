"""Assembling the matrices of large meshes, with the place of each cell's entries worked out once.

PETSc searches its rows for every entry that DOLFINx hands it, which takes several times as long as the quadrature.
Here FFCx's kernels are called from a compiled loop, and their results are added at known places.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dolfinx import fem
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from petsc4py import PETSc

from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import all_ranks
from infdim_bayes.runtime.compilation import kernel
from infdim_bayes.runtime.weak_tables import WeakTable

type Indices = NDArray[np.uint32]

MIN_CELLS = 1000
"""On fewer cells, a whole job would save less time than it takes to compile the loops."""
MAX_ENTRIES = 2**27
"""The most entries that a rank's cell matrices may have together. That bounds the table of their places by half a
gigabyte, and PETSc's lists for the exchange between ranks by about two."""
_KINDS = (fem.IntegralType.cell, fem.IntegralType.exterior_facet)
"""These integrals couple the unknowns of one cell only."""

_known = WeakTable["CellPattern"]()


class _Places(NamedTuple):
    """This says where the cells' matrices go among the values of a matrix in compressed rows."""

    firsts: Indices
    """For each cell, and each pair of its nodes, the place of the first entry of their block."""
    row_nodes: Indices
    """The nodes of each cell's rows."""
    node_starts: Indices
    """The number of blocks in the rows before each node's."""
    block_height: int
    block_width: int


class CellPattern:
    """This is the sparsity pattern that couples the unknowns of two spaces in each cell. Making it is collective."""

    def __init__(self, rows: FieldSpace, columns: FieldSpace) -> None:
        down, across = rows.functions.dofmap, columns.functions.dofmap
        cells = rows.mesh.topology.index_map(rows.mesh.topology.dim).size_local
        height, width = (each.index_map.size_local + each.index_map.num_ghosts for each in (down, across))
        row_nodes, column_nodes = _unsigned(down.list[:cells]), across.list[:cells]
        numbers = np.arange(column_nodes.size + 1, dtype=np.int32)
        uses = scipy.sparse.csr_array(
            (numbers[:-1], column_nodes.ravel(), numbers[:: column_nodes.shape[1]]), (cells, width)
        ).tocsc()
        firsts = np.empty((cells, row_nodes.shape[1], column_nodes.shape[1]), np.uint32)
        graph = (*map(_unsigned, (uses.indptr, uses.indices, uses.data)), row_nodes)
        starts, indices = np.zeros(height + 1, np.uint32), np.empty(0, np.uint32)
        _list_columns(*graph, np.full(height, -1, np.int32), starts[1:], indices, firsts)
        starts = np.cumsum(starts, dtype=np.uint32)
        indices = np.empty(starts[-1], np.uint32)
        _list_columns(*graph, np.full(height, -1, np.int32), starts[:-1].copy(), indices, firsts)

        self._block_sizes = down.bs, across.bs
        self._csr = starts.astype(PETSc.IntType), indices.astype(PETSc.IntType)
        if self._block_sizes != (1, 1):
            firsts += starts[row_nodes][:, :, None] * np.uint32(down.bs - 1)
            firsts *= np.uint32(across.bs)
            blocks = np.ones((len(indices), *self._block_sizes), bool)
            whole = scipy.sparse.bsr_array(
                (blocks, *self._csr[::-1]), (height * down.bs, width * across.bs)
            ).tocsr()
            self._csr = whole.indptr.astype(PETSc.IntType), whole.indices.astype(PETSc.IntType)
        self._places = _Places(firsts, row_nodes, starts, *self._block_sizes)
        self._template = self._shared_out(rows, columns) if rows.comm.size > 1 else None

    @staticmethod
    def of(form: fem.Form, rows: FieldSpace, columns: FieldSpace) -> "CellPattern | None":
        """Return the pattern of a bilinear form, or None if DOLFINx is to assemble that. Collective.

        Forms between equal spaces share it, as a PDE's often do with the prior's.
        """
        cells = rows.mesh.topology.index_map(rows.mesh.topology.dim)
        elements, kinds = [space.functions.element for space in (rows, columns)], set(form.integral_types)
        entries = cells.size_local * elements[0].space_dimension * elements[1].space_dimension
        if cells.size_global < MIN_CELLS or not all_ranks(
            rows.comm,
            _KINDS[0] in kinds
            and kinds.issubset(_KINDS)
            and not form._cpp_object.needs_facet_permutations
            and not any(element.needs_dof_transformations for element in elements)
            and entries <= MAX_ENTRIES,
        ):
            return None
        pattern = _known.get(key := (rows.comm.handle, hash(rows), hash(columns)))
        # Ranks collect garbage at different times, so one may still have a pattern that another has lost.
        if not all_ranks(rows.comm, pattern is not None) or pattern is None:
            pattern = CellPattern(rows, columns)
            _known.put(key, pattern)
        return pattern

    def _shared_out(self, rows: FieldSpace, columns: FieldSpace) -> PETSc.Mat:
        """Return a matrix over several ranks, which takes each rank's values, with those of its ghost rows."""
        mat = PETSc.Mat().create(home_comm(rows.comm))
        mat.setSizes([(space.local_size, space.size) for space in (rows, columns)])
        mat.setBlockSizes(*self._block_sizes)
        mat.setType("aij")
        starts, indices = self._csr
        mat.setPreallocationCOO(
            _global_numbers(rows).repeat(np.diff(starts)), _global_numbers(columns)[indices]
        )
        mat.setValuesCOO(np.zeros(len(indices)))
        return mat

    def allocate(self, rows: FieldSpace, columns: FieldSpace) -> SparseMatrix:
        """Return a matrix of zeros between these spaces, which equal the pattern's own. Collective."""
        home_comm(rows.comm)  # which frees what all ranks have dropped
        if self._template is not None:
            return SparseMatrix(self._template.duplicate(), rows, columns)
        return SparseMatrix.around(*self._csr, np.zeros(len(self._csr[1])), rows, columns, self._block_sizes)

    def assemble(self, form: fem.Form, matrix: SparseMatrix) -> None:
        """Overwrite a matrix from `allocate` with that of the form. Collective."""
        values = np.empty(len(self._csr[1])) if matrix.entries is None else matrix.entries.values
        values[:] = 0.0
        constants, geometry, code = fem.pack_constants(form), form.mesh.geometry, form.ufcx_form
        nodes, places = _unsigned(geometry.dofmaps[0]), self._places
        cell_matrix = np.empty(
            places.firsts.shape[1] * places.firsts.shape[2] * places.block_height * places.block_width
        )
        scratch = cell_matrix, np.empty((nodes.shape[1], 3))
        for (kind, number), coefficients in fem.pack_coefficients(form).items():
            entities = form._cpp_object.domains(kind, number)
            integral = code.form_integrals[code.form_integral_offsets[kind.value] + number]
            address = int(form.module.ffi.cast("intptr_t", integral.tabulate_tensor_float64))
            entities = _unsigned(entities if entities.ndim == 2 else entities[:, None])
            _add_integrals(
                address, entities, coefficients, constants, geometry.x, nodes, places, values, *scratch
            )
        if matrix.entries is None:
            matrix.mat.setValuesCOO(values, PETSc.InsertMode.INSERT_VALUES)
        else:
            matrix.mat.assemble()  # so that PETSc knows of the change


def _unsigned(numbers: np.ndarray) -> Indices:
    """Return numbers without a sign, which Numba need not test for counting from the end."""
    return np.ascontiguousarray(numbers, np.int32).view(np.uint32)


def _global_numbers(space: FieldSpace) -> np.ndarray:
    """Return the global number of each local unknown, with the ghosts last."""
    nodes, size = space.functions.dofmap.index_map, space.functions.dofmap.bs
    numbers = np.concatenate([np.arange(*nodes.local_range), nodes.ghosts])
    return (size * numbers[:, None] + np.arange(size)).ravel().astype(PETSc.IntType)


@kernel
def _list_columns(
    use_starts: Indices,
    cells: Indices,
    uses: Indices,
    row_nodes: Indices,
    latest: NDArray[np.int32],
    ends: Indices,
    indices: Indices,
    places: Indices,
) -> None:
    """Append each column to the rows with which it shares a cell, in ascending order, and note the cells' `places`.

    The first three arguments list where each column's node occurs in the table of the cells' nodes. `ends` is where
    each row goes on, and `latest` is its last column so far. If `indices` is empty, the columns are only counted.
    """
    for column in range(len(use_starts) - 1):
        for use in range(use_starts[column], use_starts[column + 1]):
            cell = cells[use]
            j = uses[use] - cell * places.shape[2]
            for i in range(places.shape[1]):
                row = row_nodes[cell, i]
                end = ends[row] + np.uint32(latest[row] != column)
                ends[row], latest[row] = end, column
                if len(indices):
                    places[cell, i, j], indices[end - 1] = end - 1, column


@intrinsic
def _tabulate(typing: Any, address: Any, arrays: Any) -> Any:
    """Call the UFCx kernel at this address with its first five arguments. It must need no facet permutations."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = [
            builder.bitcast(context.make_array(kind)(context, builder, array).data, cgutils.voidptr_t)
            for kind, array in zip(arrays, cgutils.unpack_tuple(builder, values[1]), strict=True)
        ]
        function = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * 7).as_pointer()
        builder.call(builder.inttoptr(values[0], function), pointers + [cgutils.voidptr_t(None)] * 2)

    return types.none(address, arrays), emit


@kernel
def _add_integrals(
    address: int,
    entities: Indices,
    coefficients: Array,
    constants: Array,
    points: Array,
    nodes: Indices,
    places: _Places,
    values: Array,
    cell_matrix: Array,
    corners: Array,
) -> None:
    """Add one integral to a matrix's values. Each entity is a cell, or a cell and the number of a facet in it."""
    firsts, height, width = places.firsts, places.block_height, places.block_width
    for number in range(len(entities)):
        cell = entities[number, 0]
        for i in range(len(corners)):
            for axis in range(3):
                corners[i, axis] = points[nodes[cell, i], axis]
        for k in range(len(cell_matrix)):
            cell_matrix[k] = 0.0
        _tabulate(address, (cell_matrix, coefficients[number], constants, corners, entities[number, 1:]))
        if height == width == 1:
            for k, place in enumerate(firsts[cell].flat):
                values[place] += cell_matrix[k]
            continue
        k = 0
        for i in range(firsts.shape[1]):
            node = places.row_nodes[cell, i]
            row_length = width * np.int64(places.node_starts[node + 1] - places.node_starts[node])
            for row in range(height):
                for j in range(firsts.shape[2]):
                    for column in range(width):
                        values[np.uint64(firsts[cell, i, j] + row * row_length + column)] += cell_matrix[k]
                        k += 1
