"""Steady PDEs. The adjoint, the gradient and the Hessian all come from the user's one weak form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import ufl
from dolfinx import fem

from infdim_bayes.core.distributions.base import FieldLike, ParameterLike
from infdim_bayes.core.models.base import Linearization
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.fem.forms import ParameterSymbol
from infdim_bayes.fem.pde.adjoint import PDELinearization
from infdim_bayes.fem.pde.forward import ForwardSolution
from infdim_bayes.fem.pde.greens import ReciprocalLinearization
from infdim_bayes.fem.pde.model import DEFAULT_MEMORY, BoundaryConditions, PDEModel
from infdim_bayes.fem.pde.parameter import ParameterSpaces
from infdim_bayes.fem.pde.sources import SourcesLike
from infdim_bayes.fem.pde.state.modes import NullspaceLike
from infdim_bayes.fem.pde.state.symbols import StateSpaces, StateSymbol, TestSymbol
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.solvers.petsc_options import PetscOptions
from infdim_bayes.linalg.solvers.selection import SolverChoice

type Residual = Callable[[StateSymbol, ParameterSymbol, TestSymbol], ufl.Form]
"""This function gives a steady weak form from the state u, the parameter m and the test function v."""

LARGE_STATE, SOLVE_SPEEDUP = 20_000, 6
"""With so many unknowns a lone solve is bound by reading the factors or the matrix, and one in a block is so many times
cheaper, as measured on darcy2d with the prior's solves. The factors of a solid gain twice that, as on darcy3d."""


class SteadyPDE(PDEModel):
    """This model solves residual(u, m, v) = 0 for all v, and reads the state u at the sensors.

    A nonlinear form is solved by Newton's method. The derivatives come from the form, by the discrete adjoint method.
    The form, the conditions, the loads and the functionals may be complex, and the data are then complex too.

    Args:
        residual: Gives the weak form from the state, the parameter and the test function.
        state: The space of u: scalar, vector or mixed. Or a dict of spaces and `Scalars`, and then u and v are dicts.
        parameter: The space of m, on any mesh; `Scalars` or `Regions`; or a dict of those, and then m is a dict.
        observe: `Points`, `Functionals`, or a list of those.
        bcs: Dirichlet conditions on u: DOLFINx's, and `Dirichlet` for values that depend on m. For a state in
            parts, they may be in a dict by part.
        sources: The experiments, if there are several: `Points`, or a list with an entry for each. An entry is a
            `Load`, what a `Load` takes, a dict of values for Constants and Functions, or a list of those.
        nullspace: For a singular operator, "constant", "rigid" or a list of fields. The state is then the solution
            that is orthogonal to those in L2.
        quadrature_degree: The degree for integrals that name none. By default, UFL's estimate for the residual.
        initial_guess: Where a nonlinear solve starts. By default, the boundary data extended inwards.
        solver: "direct", "iterative", or "auto", which chooses by the size and the kind of the operator.
        petsc_options: Options for KSP, PC and SNES, without a prefix.
        memory: The bytes on each rank for what is kept only to save work.

    Raises:
        InputError: If the form is not linear in v, does not depend on u or on a part of m, or has a field of another
            mesh; if a sensor lies outside the mesh; or if another argument does not fit the state.
    """

    def __init__(
        self,
        residual: Residual,
        *,
        state: StateSpaces,
        parameter: ParameterSpaces,
        observe: Sensors | Sequence[Sensors],
        bcs: BoundaryConditions = (),
        sources: SourcesLike | None = None,
        nullspace: NullspaceLike | None = None,
        quadrature_degree: int | None = None,
        initial_guess: FieldLike | Mapping[str, FieldLike] | None = None,
        solver: SolverChoice = "auto",
        petsc_options: PetscOptions | None = None,
        memory: float = DEFAULT_MEMORY,
    ) -> None:
        super().__init__(
            residual,
            state=state,
            parameter=parameter,
            time_stepping=None,
            observe=observe,
            bcs=bcs,
            sources=sources,
            nullspace=nullspace,
            quadrature_degree=quadrature_degree,
            solver=solver,
            petsc_options=petsc_options,
            memory=memory,
        )
        self._guess = None if initial_guess is None else self.layout.unwrap(initial_guess, "initial_guess")
        self._uses_reciprocity = self._reciprocity_applies()
        if self._uses_reciprocity:  # the prior's two solves are left, and two sparse products for each source
            self.costs = replace(self.costs, gauss_newton_product=2 + len(self.sources) // 2)
        elif self.state_space.size >= LARGE_STATE:
            is_solid = self.state_space.nodal_dimension == 3 and not self.equation.policy.is_large(
                self.state_space
            )
            self.costs = replace(self.costs, solve_speedup=SOLVE_SPEEDUP * (1 + is_solid))

    def _reciprocity_applies(self) -> bool:
        """Return whether several sources share their adjoint equations, and the receivers' solutions fit the budget."""
        forms = [self.equation.state_jacobian, *self.observation.state_gradients]
        return (
            len(self.sources) > 1
            and not any(
                self.dependencies.on_state(form) or self.dependencies.on_source(form) for form in forms
            )
            and self.observation.receiver_count * self.state_bytes <= self.memory / 2
        )

    def at(self, parameter: Block, near: Linearization | None = None) -> Linearization:
        """Solve the PDE for all sources.

        Args:
            parameter: One primal vector of `space`.
            near: This model at a nearby parameter, from whose states a nonlinear solve starts.

        Returns:
            The predicted data, with their derivatives.

        Raises:
            InputError: If a load does not balance, where the operator has a nullspace.
            SolveError: If the operator is singular, or a solver does not converge.
        """
        linearization = ReciprocalLinearization if self._uses_reciprocity else PDELinearization
        return linearization(self._solution(parameter, near))

    def solve(
        self, parameter: ParameterLike, *, source: int = 0
    ) -> fem.Function | dict[str, fem.Function | np.ndarray]:
        """Solve the PDE, and return its state.

        Args:
            parameter: The parameter m.
            source: The number of the source whose state is wanted, counted from 0.

        Returns:
            The state u. One in parts is a dict, which has an array for `Scalars`.

        Raises:
            InputError: If the parameter does not fit the model, or there is no such source.
            SolveError: If the operator is singular, or a solver does not converge.
        """
        self._require_source(source)
        solution = self._solution(self.space.unwrap(parameter, "the parameter"), None)
        solution.close()
        return self.layout.shown.wrap(solution.last.array[:, source], "state")

    def _solution(self, parameter: Block, near: Linearization | None) -> ForwardSolution:
        if isinstance(near, PDELinearization) and not self.is_linear:
            return ForwardSolution(self, parameter, near.solution.last)
        guesses = None if self._guess is None else self._guess[[0] * len(self.sources)]
        return ForwardSolution(self, parameter, guesses)
