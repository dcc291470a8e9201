"""Assembly at known places against DOLFINx's own, and the products of such matrices with blocks."""

import basix.ufl
import dolfinx.fem.petsc
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from numpy.testing import assert_allclose

from infdim_bayes.fem import cell_assembly
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.forms import MatrixForm
from infdim_bayes.linalg.sparse import SparseMatrix

SCALAR, QUADRATIC = (basix.ufl.element("P", "triangle", degree) for degree in (1, 2))
VECTOR, TRIPLE = (basix.ufl.element("P", "triangle", 1, shape=(size,)) for size in (2, 3))
ELEMENTS = {
    "scalar": (QUADRATIC, SCALAR),
    "blocks": (VECTOR, TRIPLE),
    "mixed": (basix.ufl.mixed_element([VECTOR, QUADRATIC]), VECTOR),
    "real": (basix.ufl.real_element("triangle", ()), SCALAR),
    "oriented": (basix.ufl.element("RT", "triangle", 2), SCALAR),
}


def weighted(argument):
    return ufl.dot(argument, ufl.as_vector([1, 2, 3, 4][: len(argument)])) if argument.ufl_shape else argument


@pytest.mark.parametrize(
    "kind",
    [
        "scalar",
        pytest.param("blocks", marks=pytest.mark.split),
        *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("mixed", "real", "oriented")),
    ],
)
def test_the_matrix_and_its_products_are_those_of_dolfinx(comm, kind, monkeypatch):
    """The form has a subdomain, a part of the boundary, a field and a constant, and the last two change."""
    monkeypatch.setattr(cell_assembly, "MIN_CELLS", 0)
    domain = mesh.create_unit_square(comm, 5, 4)
    rows, columns = (FieldSpace(fem.functionspace(domain, each)) for each in ELEMENTS[kind])
    field, constant = fem.Function(fem.functionspace(domain, SCALAR)), fem.Constant(domain, 2.0)
    dx, ds = (
        measure(
            subdomain_data=mesh.meshtags(
                domain, dim, mesh.locate_entities(domain, dim, lambda x: x[0] < 0.5), 7
            )
        )
        for measure, dim in ((ufl.dx, 2), (ufl.ds, 1))
    )
    product = weighted(ufl.TestFunction(rows.functions)) * weighted(ufl.TrialFunction(columns.functions))
    form = MatrixForm(
        field * product * dx + constant * product * dx(7) + field**2 * product * ds(7), rows, columns
    )
    matrix, rng = None, np.random.default_rng(comm.rank)
    for slope in (1.0, 3.0):
        field.interpolate(lambda x, slope=slope: x[0] + slope * x[1])
        constant.value = slope
        matrix = form.assemble(matrix)
        exact = SparseMatrix(dolfinx.fem.petsc.assemble_matrix(form.compiled), rows, columns)
        exact.mat.assemble()
        assert_allclose(matrix.owned_rows().toarray(), exact.owned_rows().toarray(), atol=1e-14)
        for transpose, space, action in (
            (False, columns, exact.mat.mult),
            (True, rows, exact.mat.multTranspose),
        ):
            for width in (1, 5, 19):
                values = rng.standard_normal((space.local_size, width))
                products = matrix.multiply(values, transpose=transpose)
                assert_allclose(products, exact.by_column(action, values, transpose), atol=1e-13)
        exact.mat.destroy()
    assert (form._pattern is None) == (kind == "oriented")
    if kind == "blocks":
        assert matrix.mat.getBlockSizes() == (2, 3)
