"""Analysing, compiling and assembling UFL forms."""

from typing import Any

import dolfinx.fem.petsc
import numpy as np
import ufl
from dolfinx import cpp, fem
from ufl.algorithms import compute_form_data, expand_derivatives, extract_coefficients
from ufl.algorithms.analysis import extract_type
from ufl.algorithms.check_arities import ArityMismatch

from ..errors import InputError
from ..linalg.blocks import Block
from ..linalg.sparse import SparseMatrix, home_comm
from .fields import FieldSpace
from .jit import JIT_OPTIONS


def fix_quadrature(form: ufl.Form, degree: int | None) -> ufl.Form:
    """Give every integral that has none a quadrature degree: `degree`, or UFL's estimate for this form.

    Derivatives inherit it. Left alone, UFL raises the degree with each derivative, and what is assembled is
    then not the derivative of what was solved.
    """
    try:
        data = compute_form_data(
            form, do_apply_function_pullbacks=True, do_apply_integral_scaling=True, do_apply_geometry_lowering=True,
            preserve_geometry_types=(ufl.classes.Jacobian,), do_append_everywhere_integrals=False,
        )  # fmt: skip
    except (ArityMismatch, ValueError) as error:
        raise InputError(f"the form must be linear in the test function, in every term: {error}") from None
    estimates: dict[str, int] = {}
    for group in data.integral_data:
        for integral in group.integrals:
            estimate = int(np.max(integral.metadata()["estimated_polynomial_degree"]))
            estimates[group.integral_type] = max(estimate, estimates.get(group.integral_type, 0))

    def fixed(integral: ufl.Integral) -> ufl.Integral:
        if integral.metadata().get("quadrature_degree", -1) >= 0:
            return integral
        chosen = estimates.get(integral.integral_type(), 0) if degree is None else degree
        return integral.reconstruct(metadata=integral.metadata() | {"quadrature_degree": chosen})

    return ufl.Form([fixed(integral) for integral in form.integrals()])


def derivative(form: ufl.Form, field: fem.Function, direction: ufl.Argument) -> ufl.Form:
    """The derivative, worked out, so that it is empty where it is zero."""
    return form if form.empty() else expand_derivatives(ufl.derivative(form, field, direction))


def is_affine(form: ufl.Form, slope: ufl.Form, field: fem.Function) -> bool:
    """Whether `form`, whose derivative in `field` is `slope`, is affine in it. A switch on it is not."""
    switches = extract_type(form, ufl.classes.Condition)
    return field not in slope.coefficients() and not any(field in extract_coefficients(s) for s in switches)


def compile_form(form: ufl.Form) -> fem.Form:
    return fem.form(form, jit_options=JIT_OPTIONS)


class VectorForm:
    """A linear form, assembled into a dual vector."""

    def __init__(self, form: ufl.Form, space: FieldSpace) -> None:
        self._space = space
        self._form = compile_form(form)
        self._vector = space.new_vector()

    def assemble(self) -> Block:
        self._vector.array[:] = 0.0
        fem.assemble_vector(self._vector.array, self._form)
        return Block(self._space, self._space.owned_sums(self._vector), dual=True)


class MatrixForm:
    """A bilinear form. Dirichlet rows and columns become those of the identity."""

    def __init__(self, form: ufl.Form, rows: FieldSpace, columns: FieldSpace, bcs: Any = ()) -> None:
        self._rows, self._columns, self._bcs = rows, columns, list(bcs)
        self._form = compile_form(form)

    def allocate(self) -> SparseMatrix:
        """A matrix with this form's pattern."""
        pattern = fem.create_sparsity_pattern(self._form)
        pattern.finalize()
        mat = cpp.la.petsc.create_matrix(home_comm(self._rows.comm), pattern)
        return SparseMatrix(mat, self._rows, self._columns)

    def assemble(self, matrix: SparseMatrix | None = None) -> SparseMatrix:
        """Assemble into `matrix`, which this form allocated, or into a new one."""
        matrix = matrix or self.allocate()
        matrix.mat.zeroEntries()
        dolfinx.fem.petsc.assemble_matrix(matrix.mat, self._form, bcs=self._bcs)
        matrix.mat.assemble()
        return matrix
