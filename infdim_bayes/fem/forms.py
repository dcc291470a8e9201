"""Analysing, differentiating, compiling and assembling UFL forms."""

import copy
from collections.abc import Hashable, Sequence, Set
from functools import cached_property
from typing import Any, Protocol

import basix.ufl
import dolfinx.fem.petsc
import numpy as np
import ufl
from dolfinx import cpp, fem
from ufl.algorithms import compute_form_data, expand_derivatives, extract_coefficients
from ufl.algorithms.analysis import extract_type
from ufl.algorithms.check_arities import ArityMismatch
from ufl.algorithms.map_integrands import map_integrand_dags
from ufl.corealg.multifunction import MultiFunction

from infdim_bayes.errors import InputError
from infdim_bayes.fem.cell_assembly import CellPattern
from infdim_bayes.fem.communicators import new_function, sparsity_pattern
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.form_cache import compiled, has_several_rules, with_safe_rules
from infdim_bayes.fem.systems.complex_forms import has_complex_terms, mirrors_in
from infdim_bayes.fem.systems.stacked_space import SystemSpace, members, rows_of
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.sparse import SparseMatrix, home_comm

type ParameterSymbol = fem.Function | dict[str, fem.Function]
"""The user's functions get this as m: a field on the state's mesh, or a dict of those for named parts."""

type FormInput = fem.Constant | fem.Function
"""A form reads its values from objects of these types when it is assembled."""

MAX_DEGREE = 20
"""This caps UFL's estimate of the quadrature degree, which reaches thousands for a form with nested functions, such
as that of a mapped shape. It balances accuracy against the cost of assembly, and was chosen by judgement."""


def fix_quadrature(form: ufl.Form, degree: int | None) -> ufl.Form:
    """Give every integral that has none a quadrature degree: `degree`, or UFL's estimate for this form.

    Derivatives inherit it. Left alone, UFL raises the degree with each derivative, and what is assembled is
    then not the derivative of what was solved.
    """
    try:
        data = compute_form_data(
            _stand_in(form), do_apply_function_pullbacks=True, do_apply_integral_scaling=True,
            do_apply_geometry_lowering=True, preserve_geometry_types=(ufl.classes.Jacobian,),
            do_append_everywhere_integrals=False,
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
        chosen = min(estimates.get(integral.integral_type(), 0), MAX_DEGREE) if degree is None else degree
        return integral.reconstruct(metadata=integral.metadata() | {"quadrature_degree": chosen})

    def without_single_point(integral: ufl.Integral) -> ufl.Integral:
        """Raise a facet's one-point rule beside another rule. FFCx confuses the two, and has no custom facet rules."""
        kind, rule = integral.integral_type(), integral.metadata()
        is_one_point = rule["quadrature_degree"] < 2 and rule.get("quadrature_rule", "default") == "default"
        if is_one_point and kind != "cell" and has_several_rules(form, kind):
            return integral.reconstruct(metadata=rule | {"quadrature_degree": 2})
        return integral

    form = ufl.Form([fixed(integral) for integral in form.integrals()])
    return ufl.Form([without_single_point(integral) for integral in form.integrals()])


class _RealStandIn(MultiFunction):
    """This replaces what is complex by something real of the same polynomial degree."""

    ufl_type = MultiFunction.reuse_if_untouched

    def complex_value(self, value: ufl.classes.ComplexValue) -> ufl.core.expr.Expr:
        return ufl.as_ufl(abs(complex(value)))

    def imag(self, _: ufl.classes.Imag, operand: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
        return operand


def _stand_in(form: ufl.Form) -> ufl.Form:
    """Return a form of the same degree and arity that UFL can analyse: a real one, with one test function at most."""
    if has_complex_terms(form):
        form = map_integrand_dags(_RealStandIn(), form)
    if tests := [each for each in form.arguments() if each.part() is not None]:
        domain = form.ufl_domain()
        unit = ufl.TestFunction(
            ufl.FunctionSpace(domain, basix.ufl.element("DG", domain.ufl_cell().cellname, 0))
        )
        form = ufl.replace(form, {test: unit * ufl.Coefficient(test.ufl_function_space()) for test in tests})
    return form


def derivative(form: ufl.Form, field: fem.Function, direction: ufl.Argument) -> ufl.Form:
    """Return the Gateaux derivative, expanded, so that it is empty where it is zero."""
    return form if form.empty() else expand_derivatives(ufl.derivative(form, field, direction))


def is_affine(form: "WrittenForm", jacobian: "WrittenForm", variable: "Variable") -> bool:
    """Return whether `form`, whose derivative in `variable` is `jacobian`, is affine in it. A switch on it is not."""
    switched = (field for each in form.ufl_forms for field in _fields_in(each, ufl.classes.Condition))
    return {*jacobian.inputs, *switched}.isdisjoint(variable.fields)


def may_jump(form: ufl.Form, parameters: Set[fem.Function], states: Set[fem.Function]) -> bool:
    """Return whether `form` has a switch or a kink that UFL's derivatives do not see.

    That is a condition on a parameter or a state, which is how UFL writes `sign` too, or an absolute value,
    maximum or minimum of a parameter.
    """
    kinks = (ufl.classes.Abs, ufl.classes.MaxValue, ufl.classes.MinValue)
    return bool(
        _fields_in(form, ufl.classes.Condition) & (parameters | states)
        or _fields_in(form, *kinks) & parameters
    )


def _fields_in(form: ufl.Form, *operators: type) -> set[fem.Function]:
    """Return the fields that occur in an operand of one of these UFL operators."""
    return {field for node in extract_type(form, operators) for field in extract_coefficients(node)}


class Variable:
    """A variable is a field in forms, or several, with respect to which they are differentiated.

    Attributes:
        space: The space of its values.
        fields: The field of each of that space's members. They are new ones, unless they are given.
    """

    def __init__(self, space: SystemSpace, name: str, fields: Sequence[fem.Function] = ()) -> None:
        self.space = space
        self.fields = list(fields) or [new_function(member.functions, name) for member in members(space)]

    @property
    def field(self) -> fem.Function:
        """Return the field of a variable that has only one."""
        (field,) = self.fields
        return field

    def assign(self, column: Block) -> None:
        values = column.expect(self.space, dual=False)[:, 0]
        for index, (member, field) in enumerate(zip(members(self.space), self.fields, strict=True)):
            member.assign(field, values[rows_of(self.space, index)])

    def values(self) -> Block:
        """Return a copy of the fields' present values."""
        pairs = zip(members(self.space), self.fields, strict=True)
        return Block(
            self.space, np.concatenate([field.x.array[: member.local_size] for member, field in pairs])
        )


class Assemblable(Hashable, Protocol):
    """This gives a vector or a matrix from the present values of its `inputs`, as a form does."""

    inputs: set[FormInput]

    def assemble(self, recycled: Any = None, /) -> Any:
        """Return the vector or the matrix. It may overwrite one that it gave before."""


class WrittenForm(Protocol):
    """This is a form, in one block or in several, with the fields and constants that they have."""

    inputs: set[FormInput]
    ufl_forms: list[ufl.Form]


class CompiledForm:
    """This holds a form, and compiles it at its first use. `inputs` are the fields and constants in it."""

    def __init__(self, form: ufl.Form) -> None:
        self.ufl_form, self.ufl_forms = form, [form]
        self.inputs: set[FormInput] = {*form.coefficients(), *form.constants()}
        self._mirrors = mirrors_in(self.inputs)
        self.inputs |= {mirror.original for mirror in self._mirrors}

    @property
    def compiled(self) -> fem.Form:
        """Return DOLFINx's form, with the present values of any complex Constants and Functions."""
        for mirror in self._mirrors:
            mirror.refresh()
        return self._compiled

    @cached_property
    def _compiled(self) -> fem.Form:
        return compiled(self.ufl_form.ufl_domain().ufl_cargo().comm, fem.form, with_safe_rules(self.ufl_form))


class VectorForm(CompiledForm):
    """This is a linear form, which is assembled into a dual vector."""

    def __init__(self, form: ufl.Form, space: FieldSpace) -> None:
        super().__init__(form)
        self._space = space

    def assemble(self, _: Block | None = None) -> Block:
        """Return a new dual vector. The argument is ignored: it lets a cache treat vectors as it does matrices."""
        vector = self._space.scratch
        vector.array[:] = 0.0
        fem.assemble_vector(vector.array, self.compiled)
        return Block(self._space, self._space.owned_sums(vector), dual=True)


class MatrixForm(CompiledForm):
    """This is a bilinear form, with its test function in `rows` and its trial function in `columns`."""

    def __init__(self, form: ufl.Form, rows: FieldSpace, columns: FieldSpace) -> None:
        super().__init__(form)
        self._rows, self._columns = rows, columns

    @cached_property
    def _pattern(self) -> CellPattern | None:
        return CellPattern.of(self.compiled, self._rows, self._columns)

    def allocate(self) -> SparseMatrix:
        """Return a new matrix with this form's sparsity pattern."""
        if self._pattern:
            return self._pattern.allocate(self._rows, self._columns)
        leaky = cpp.la.petsc.create_matrix(home_comm(self._rows.comm), sparsity_pattern(self.compiled))
        # The same matrix; DOLFINx's wrapper has one reference too many, and is never freed.
        mat = copy.copy(leaky)
        leaky.destroy()
        return SparseMatrix(mat, self._rows, self._columns)

    def assemble(self, matrix: SparseMatrix | None = None) -> SparseMatrix:
        """Assemble into `matrix`, which this form allocated, or into a new one."""
        matrix = matrix or self.allocate()
        if self._pattern:
            self._pattern.assemble(self.compiled, matrix)
            return matrix
        matrix.mat.zeroEntries()
        dolfinx.fem.petsc.assemble_matrix(matrix.mat, self.compiled)
        matrix.mat.assemble()
        return matrix
