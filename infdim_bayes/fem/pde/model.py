"""What steady and transient models share. A steady model is a single step with no state before it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import ufl
from dolfinx import fem

from infdim_bayes.core.dates import TimesLike, TimeUnit
from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.models.transformed import ModelWithSpace
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError
from infdim_bayes.fem.equations.dirichlet import Dirichlet, assignment, call_on_symbols
from infdim_bayes.fem.equations.equation import Condition, Equation, FixedValues, is_complex_bc
from infdim_bayes.fem.field_space import require_on_mesh
from infdim_bayes.fem.forms import (
    Assemblable,
    CompiledForm,
    FormInput,
    ParameterSymbol,
    Variable,
    fix_quadrature,
    is_affine,
    may_jump,
)
from infdim_bayes.fem.geometry.locate import Locator
from infdim_bayes.fem.pde.observation import ObservationOperator
from infdim_bayes.fem.pde.parameter import ParameterFields, ParameterSpaces
from infdim_bayes.fem.pde.sources import Source, SourcesLike, WrittenSource, written_sources
from infdim_bayes.fem.pde.state.layout import StateLayout
from infdim_bayes.fem.pde.state.modes import NullspaceLike, make_nullspace
from infdim_bayes.fem.pde.state.point_loads import PointLoad
from infdim_bayes.fem.pde.state.symbols import StateSpaces, StateSymbols
from infdim_bayes.fem.pde.step_cache import Dependencies
from infdim_bayes.fem.pde.time_grid import Schedule, TimeGrid, with_counted_times
from infdim_bayes.fem.systems.complex_forms import Splitter
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.solvers.petsc_options import PetscOptions, collect_options
from infdim_bayes.linalg.solvers.selection import SolverChoice
from infdim_bayes.runtime.checks import positive_number, whole_number
from infdim_bayes.runtime.groups import Groups

type InitialValue = FieldLike | Callable[[ParameterSymbol], Any]
type InitialState = InitialValue | Mapping[str, InitialValue]
"""An initial state is a number, a field or a UFL expression, or a function that gives one of those from m. For a
state in parts, it is a dict of those."""

type Conditions = fem.DirichletBC | Dirichlet | Iterable[fem.DirichletBC | Dirichlet]
type BoundaryConditions = Conditions | Mapping[str, Conditions]
"""A model takes one Dirichlet condition or several, of which later ones prevail; or a dict of those by part."""

DEFAULT_MEMORY = 2**31
"""Each rank has this budget in bytes by default. It was chosen by judgement, to fit a laptop."""


@dataclass(frozen=True)
class TimeStepping:
    """These are the arguments that a transient model has beyond a steady one's, as `TransientPDE` takes them."""

    times: TimesLike
    initial: InitialState
    schedule: Schedule | None
    time_unit: TimeUnit | None
    start: TimesLike | None


class PDEModel(ModelWithSpace):
    """This holds the forms of a model. Its solutions share them, and assign their own values before they assemble.

    Attributes:
        layout: The state's parts, and whether it is complex.
        state_space: The space of the state u.
        state: The variable that stands for u in the forms.
        parameter: The fields that stand for m in the forms.
        time_grid: The steps of a transient model. It is None for a steady one, as are the next two.
        old_state: The variable that stands for the state before a step.
        initial_equation: The equation that gives the state of step 0.
        equation: The equation of each of the steps from 1 to `steps`.
        sources: The experiments. There is one at least.
        observation: The map from states to data.
        dependencies: What changes from step to step and from source to source.
        stored_states: How many states the budget allows. They get half of `memory`.
        needs_states: Whether a first derivative depends on the state, so that sweeps must have the states again.
        has_affine_steps: Whether a step's residual is a matrix times the state before it, plus a constant vector.
    """

    has_hessian = True

    def __init__(
        self,
        weak_form: Callable[..., ufl.Form],
        *,
        state: StateSpaces,
        parameter: ParameterSpaces,
        time_stepping: TimeStepping | None,
        observe: Sensors | Sequence[Sensors],
        bcs: BoundaryConditions,
        sources: SourcesLike | None,
        nullspace: NullspaceLike | None,
        quadrature_degree: int | None,
        solver: SolverChoice,
        petsc_options: PetscOptions | None,
        memory: float,
    ) -> None:
        if quadrature_degree is not None:
            whole_number("quadrature_degree", quadrature_degree)
        self.memory = positive_number("memory", memory)
        symbols = StateSymbols(state, is_transient=time_stepping is not None)
        self.parameter = ParameterFields(parameter, symbols.mesh)
        m, parameter_fields = self.parameter.symbol, {variable.field for variable in self.parameter.variables}

        self.time_grid: TimeGrid | None = None
        initial = None
        if time_stepping is not None:
            self.time_grid = TimeGrid(
                symbols.mesh,
                time_stepping.times,
                time_stepping.schedule,
                time_stepping.time_unit,
                time_stepping.start,
            )
        times = self.time_grid.times if self.time_grid else None
        self.steps = 1 if times is None else len(times) - 1
        form = fix_quadrature(_called(weak_form, symbols, m, self.time_grid), quadrature_degree)
        if time_stepping is not None:
            initial = _initial_form(time_stepping.initial, symbols, m, form)
        written_conditions = _written_conditions(bcs, symbols, m, self.time_grid)
        written = written_sources(sources, symbols, m, times)

        self.layout = layout = StateLayout(
            symbols, is_complex=_is_complex(form, initial, written_conditions, written)
        )
        for source in written if layout.is_complex else ():
            source.require_consistent_conjugates(form, layout.splitter)
        self.state_space, self.state, self.old_state = layout.space, layout.new, layout.old
        self.state_bytes = 8 * self.state_space.size / self.state_space.comm.size
        self.stored_states = int(self.memory / 2 / self.state_bytes)
        conditions: list[Condition] = [
            layout.rows(each) if isinstance(each, ufl.Form) else FixedValues(each, layout.part_rows[part])
            for part, each in written_conditions
        ]
        locator = Locator(symbols.mesh)
        self.sources = [Source(each, layout, self.parameter.variables, locator) for each in written]
        self.observation = ObservationOperator(
            with_counted_times(observe, self.time_grid),
            layout,
            self.parameter.variables,
            m,
            locator,
            times=times,
            sources=len(self.sources),
            degree=quadrature_degree,
        )
        super().__init__(self.parameter.space, self.observation.size, sensors=self.observation.sensors)
        self.is_complex = self.observation.is_complex
        self.comm, self.groups = (
            self.state_space.comm,
            self.state_space.groups,
        )  # an array parameter has no ranks
        self.costs = replace(self.costs, gauss_newton_product=2 * len(self.sources))

        old_states = [self.old_state] if self.old_state else []
        inputs = [*old_states, *self.parameter.variables]
        options = collect_options(petsc_options, "pde_")
        singular = None if nullspace is None else partial(make_nullspace, nullspace, layout)
        self.equation = Equation(
            layout.rows(form),
            self.state,
            inputs,
            conditions,
            options,
            self.counts,
            solver,
            singular,
            self.steps,
        )
        self.initial_equation = (
            None if initial is None else _initial_equation(initial, layout, self.parameter)
        )
        equations = [self.equation, *([self.initial_equation] if self.initial_equation else [])]
        loads = [load for source in self.sources for load, _ in source.varying_loads]
        blocks = [*(block for each in equations for block in each.residual_blocks), *loads]
        forms = [
            each for block in blocks if not isinstance(block, PointLoad) for each in block.form.ufl_forms
        ]
        forms += self.observation.functionals
        at_points = {each for load in loads if isinstance(load, PointLoad) for each in load.form.inputs}
        self.parameter.require_used(forms, at_points, has_loads=any(each.loads for each in written))
        _require_overrides_used(self.sources, self.time_grid, forms, at_points, conditions)

        self.dependencies = Dependencies([self.state, *old_states], self.sources, self.time_grid)
        weights = [each for load in loads if isinstance(load, PointLoad) for each in load.expressions]
        self.may_jump = any(
            may_jump(each, parameter_fields, self.dependencies.state_fields) for each in (*forms, *weights)
        )
        derivatives: list[Assemblable] = [self.equation.state_jacobian]
        derivatives += [jacobian for each in equations for jacobian in each.input_jacobians]
        derivatives += [each for _, receivers in self.observation.receivers for each in receivers.derivatives]
        self.needs_states = any(map(self.dependencies.on_state, derivatives))
        self.has_affine_steps = _has_affine_steps(
            self.equation, self.old_state, self.time_grid, self.dependencies
        )

    @property
    def is_linear(self) -> bool:
        """Return whether the form is linear in the state, so that one linear solve gives it."""
        return self.equation.is_linear

    def portion(self, groups: Groups) -> Self | None:
        """Return the model with only this group's sources, unless there are fewer sources than groups.

        Args:
            groups: The groups of ranks that divide the work.

        Returns:
            A model that shares this one's forms and gives zero for the other groups' data, or None.
        """
        if len(self.sources) < groups.count:
            return None
        chosen = range(len(self.sources))[groups.portion(len(self.sources))]
        mine = copy.copy(self)
        mine.sources = [self.sources[index] for index in chosen]
        mine.observation = self.observation.of_sources(chosen)
        return mine

    def _require_source(self, source: int) -> None:
        if whole_number("source", source) >= len(self.sources):
            raise InputError(f"source is {source}, but the model has {len(self.sources)}, counted from 0")


def _called(
    weak_form: Callable[..., ufl.Form], symbols: StateSymbols, m: ParameterSymbol, time_grid: TimeGrid | None
) -> ufl.Form:
    """Return the checked form from the user's residual(u, m, v), or step(u, u_old, m, v, t, dt)."""
    u, v = symbols.as_given(symbols.fields), symbols.as_given(symbols.tests)
    name, arguments = "residual", [u, m, v]
    if time_grid:
        name, arguments = "step", [u, symbols.as_given(symbols.old_fields), m, v, time_grid.t, time_grid.dt]
    form: Any = call_on_symbols(weak_form, name, *arguments) if callable(weak_form) else None
    if not symbols.is_linear_form(form):
        raise InputError(
            f"{name} must be a function that returns one UFL form, such as (...) * ufl.dx, "
            "with v in every term and no other test or trial function"
        )
    require_on_mesh(form, symbols.mesh, f"a field in {name}")
    for part in symbols.spaces if symbols.is_named else ():
        if symbols.tests[part] not in form.arguments():
            raise InputError(f"{name} has no equation for the part {part!r}: no term has v[{part!r}]")
        if symbols.fields[part] not in form.coefficients():
            raise InputError(f"{name} does not depend on u[{part!r}]")
    return form


def _initial_form(
    initial: InitialState, symbols: StateSymbols, m: ParameterSymbol, step: ufl.Form
) -> ufl.Form:
    """Return the form of u = `initial`. A part that is left out, which the `step` must not need, starts at zero."""

    def evaluated(value: Any) -> Any:
        if not callable(value) or isinstance(value, ufl.core.expr.Expr):
            return value
        return call_on_symbols(value, "initial (for a function of x, pass a Function or a UFL expression)", m)

    values, forms = symbols.by_part(evaluated(initial), "initial"), []
    for part, field in symbols.fields.items():
        if part not in values and symbols.old_fields[part] in step.coefficients():
            raise InputError(f"step has u_old[{part!r}], so initial must have that part too")
        name, value = f"initial[{part!r}]" if part else "initial", evaluated(values.get(part, 0.0))
        forms.append(assignment(field, symbols.tests[part], value, name, ufl.dx(symbols.mesh)))
    return sum(forms[1:], forms[0])


def _initial_equation(form: ufl.Form, layout: StateLayout, parameter: ParameterFields) -> Equation:
    """Return the initial state's equation. Its matrix is diagonal or a mass matrix, and its solves are not counted."""
    options = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-14}
    return Equation(layout.rows(form), layout.new, parameter.variables, [], options, Counts())


type _WrittenCondition = tuple[str, fem.DirichletBC | ufl.Form]


def _written_conditions(
    bcs: BoundaryConditions, symbols: StateSymbols, m: ParameterSymbol, time_grid: TimeGrid | None
) -> list[_WrittenCondition]:
    """Return the checked Dirichlet conditions with their parts, and with each `Dirichlet` turned into its form."""
    conditions = []
    for key, group in bcs.items() if isinstance(bcs, Mapping) else [(None, bcs)]:
        for index, bc in enumerate(
            [group] if isinstance(group, fem.DirichletBC | Dirichlet) else group or ()
        ):
            name = f"bcs[{index}]" if key is None else f"bcs[{key!r}][{index}]"
            if not isinstance(bc, fem.DirichletBC | Dirichlet):
                raise InputError(
                    f"{name} must come from fem.dirichletbc or Dirichlet, not be a {type(bc).__name__}"
                )
            part = getattr(bc, "part", None) or key
            if key not in (None, part):
                raise InputError(f"{name} names the part {part!r}")
            if isinstance(bc, Dirichlet):
                part = symbols.part(part, name)
                times = [time_grid.t] if time_grid else []
                conditions.append((part, bc.form(symbols.fields[part], symbols.tests[part], m, *times)))
            else:
                conditions.append((_part_of_space(bc, part, symbols, name), bc))
    return conditions


def _part_of_space(bc: fem.DirichletBC, part: str | None, symbols: StateSymbols, name: str) -> str:
    """Return the part on whose space DOLFINx's condition is."""
    allowed = list(symbols.spaces) if part is None else [symbols.part(part, name)]
    found = [
        each for each in allowed if symbols.spaces[each].functions._cpp_object.contains(bc.function_space)
    ]
    if not found:
        raise InputError(f"{name} is not on the state's space object, or on a part of it")
    if len(found) > 1:
        raise InputError(
            f"the parts {found} have one space, so {name} must say which it sets: "
            f"pass bcs={{{found[0]!r}: [...]}}, or part= to Dirichlet"
        )
    return found[0]


def _is_complex(
    form: ufl.Form,
    initial: ufl.Form | None,
    conditions: list[_WrittenCondition],
    sources: list[WrittenSource],
) -> bool:
    """Return whether anything gives the state an imaginary part."""
    written = [form, *([] if initial is None else [initial]), *(each for _, each in conditions)]
    splitter = Splitter()
    return any(
        splitter.is_complex(each) if isinstance(each, ufl.Form) else is_complex_bc(each) for each in written
    ) or any(load.is_complex(splitter) for source in sources for load in source.loads)


def _require_overrides_used(
    sources: Sequence[Source],
    time_grid: TimeGrid | None,
    forms: list[ufl.Form],
    at_points: set[FormInput],
    conditions: list[Condition],
) -> None:
    """Refuse a value from a source or a schedule that would have no effect."""
    in_forms = {each for form in forms for each in CompiledForm(form).inputs} | at_points
    in_loads = {each for source in sources for each in source.load_inputs}
    boundary_values = [each.bc.g for each in conditions if isinstance(each, FixedValues)]
    by_source = {target for source in sources for target in source.overrides}
    scheduled = set(time_grid.schedule if time_grid else ())
    if scheduled & in_loads:
        raise InputError("a Load is assembled once, so a schedule cannot reach it; give it a history")
    for target in ((by_source - in_loads) | scheduled) - in_forms:
        if not any(target._cpp_object is value for value in boundary_values):
            raise InputError("sources or schedule set a Constant or Function that no form or condition has")


def _has_affine_steps(
    equation: Equation, old_state: Variable | None, time_grid: TimeGrid | None, dependencies: Dependencies
) -> bool:
    """Return whether a step's residual is a matrix times the state before it, plus what only its length changes."""
    if old_state is None or time_grid is None or time_grid.schedule or not equation.is_linear:
        return False
    jacobian = equation.free_block.jacobians.get(old_state)
    return (
        jacobian is not None
        and is_affine(equation.free_block.form, jacobian, old_state)
        and not dependencies.on_state(jacobian)
        and not any(dependencies.on_time(residual.form) for residual in equation.residual_blocks)
    )
