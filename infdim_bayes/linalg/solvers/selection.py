"""Choosing the method for a matrix, by its fields, its size, its symmetry and the user's options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from infdim_bayes.errors import InputError
from infdim_bayes.linalg.blocks import Space
from infdim_bayes.linalg.counts import Counts
from infdim_bayes.linalg.solvers.backend import Backend, Multifrontal
from infdim_bayes.linalg.solvers.factor_cost import Outlook, outlook_of
from infdim_bayes.linalg.solvers.multifrontal.numeric import Analysis
from infdim_bayes.linalg.solvers.multigrid.backend import Multigrid
from infdim_bayes.linalg.solvers.multigrid.systems import Split, split_of
from infdim_bayes.linalg.solvers.petsc import FACTORIZATIONS, PetscSolver
from infdim_bayes.linalg.solvers.petsc_options import Options
from infdim_bayes.linalg.sparse import SparseMatrix

type SolverChoice = Literal["auto", "direct", "iterative"]
"""Users give one of these as `solver=`."""
type Methods = dict[str, Callable[[], Backend]]
"""This maps the name of each method to a function that makes its backend."""

MAX_DIRECT_UNKNOWNS = {2: 4_000_000, 3: 250_000}
"""A prior with more unknowns, by the mesh's dimension, is not factored. Its variances are then estimates, which
define a Matern prior. So these numbers depend neither on the machine nor on the release."""
MULTIGRID = ("multigrid", "multigrid with a Schur complement")


@dataclass
class SolverPolicy:
    """A policy holds the settings of all solvers for one sparsity pattern, and what they have found out about it.

    Attributes:
        name: What messages call the matrix.
        options: The user's PETSc options, without a prefix. One that names a method prevails over `choice`.
        choice: The user's `solver` argument.
        hint: Advice for the message about a singular matrix.
        solves_per_matrix: About how many solves each factorisation would serve, if the choice between factoring and
            iterating is to follow from their costs. With None it follows from `is_large`.
        counts: The tally to which solves and factorisations are added.
        analysis: The multifrontal solver's symbolic analysis, once it has been made.
        working_methods: The methods that have worked on some matrix.
        failed_methods: The methods that failed where another worked, and have never worked. They are skipped.
    """

    name: str
    options: Options
    choice: SolverChoice = "auto"
    hint: str = ""
    solves_per_matrix: int | None = None
    counts: Counts = field(default_factory=Counts)
    analysis: Analysis | None = None
    working_methods: set[str] = field(default_factory=set)
    failed_methods: set[str] = field(default_factory=set)
    _plan: tuple[Split | None, Outlook] | None = None

    def __post_init__(self) -> None:
        if self.choice not in ("auto", "direct", "iterative"):
            raise InputError(f"solver must be 'auto', 'direct' or 'iterative', not {self.choice!r}")

    def is_large(self, space: Space) -> bool:
        """Return whether a prior on this space is not to be factored."""
        limit = MAX_DIRECT_UNKNOWNS.get(space.nodal_dimension, np.inf)
        return self.choice == "iterative" or (self.choice == "auto" and space.size > limit)

    def analysed(self, matrix: SparseMatrix) -> Analysis:
        """Return the symbolic analysis of the pattern, which is made at the first call. Collective."""
        self.analysis = self.analysis or Analysis(matrix)
        return self.analysis

    def _planned(self, matrix: SparseMatrix, symmetric: bool) -> tuple[Split | None, Outlook]:
        """Return the split of the fields for multigrid, if it has one, and the outlook of a factorisation."""
        if self._plan is None:
            split = split_of(matrix.rows.discretization)
            if self.solves_per_matrix is None or self.choice != "auto" or split is None:
                outlook = Outlook(*[not self.is_large(matrix.rows)] * 2)
            else:
                outlook = outlook_of(matrix, split, symmetric=symmetric, solves=self.solves_per_matrix)
            self._plan = split, outlook
        return self._plan

    @property
    def prefers_multigrid(self) -> bool:
        """Return whether multigrid has been chosen, and has worked."""
        return not self.working_methods.isdisjoint(MULTIGRID)

    def _multigrid(self, split: Split, symmetric: bool, max_rate: float) -> Methods:
        """Return multigrid on panels, unless the user's options are for parts of PETSc that it does not have."""
        name, given = self.name, self.options
        own = {key: value for key, value in given.items() if key.startswith(("ksp_rtol", "pc_gamg_"))}
        if split.second or not any(
            key.startswith(("ksp_", "pc_hypre_", "mg_")) for key in given.keys() - own
        ):
            return {MULTIGRID[bool(split.second)]: partial(Multigrid, name, split, own, symmetric, max_rate)}
        package = "gamg" if any(key.startswith(("pc_gamg_", "mg_")) for key in given) else "hypre"
        defaults = {"ksp_type": "gmres", "pc_type": package}
        return {f"{package} in PETSc's GMRES": partial(PetscSolver, name, defaults, given)}

    def methods(self, matrix: SparseMatrix, symmetric: bool, has_positive_diagonal: bool) -> Methods:
        """Return the methods to try on this matrix, in order."""
        name, given, pc_type = self.name, self.options, self.options.get("pc_type")
        if pc_type == "cholesky" and not symmetric:
            raise InputError(f"petsc_options ask for Cholesky, but {name} is not symmetric; use lu")
        if pc_type not in FACTORIZATIONS and (pc_type or given.get("ksp_type", "preonly") != "preonly"):
            return {
                "the iteration in petsc_options": partial(PetscSolver, name, {"ksp_type": "gmres"}, given)
            }

        methods: Methods = {}
        names_a_method = not given.keys().isdisjoint(["pc_type", "pc_factor_mat_solver_type", "ksp_type"])
        split, outlook = self._planned(matrix, symmetric)
        if not ((outlook.fit and outlook.faster) or names_a_method):
            if split is not None:
                methods = self._multigrid(split, symmetric, outlook.max_rate)
            elif self.choice == "iterative":
                raise InputError(
                    f"multigrid needs continuous elements, or a velocity or a flux with its pressure, which {name} "
                    "does not have; use solver='direct', or give a preconditioner in petsc_options"
                )
            if self.choice == "iterative" or (self.prefers_multigrid and not outlook.fit):
                return methods  # if it fails now, the matrix is extreme
        if has_positive_diagonal and not given:
            multifrontal = f"multifrontal {'Cholesky' if symmetric else 'LU'}"
            methods[multifrontal] = lambda: Multifrontal(self.analysed(matrix), symmetric)
        package = given.get("pc_factor_mat_solver_type", "mumps")
        pc_type = pc_type or ("cholesky" if symmetric and package in ("mumps", "cholmod") else "lu")
        defaults = {"ksp_type": "preonly", "pc_type": pc_type, "pc_factor_mat_solver_type": package}
        return methods | {f"{package}'s {pc_type}": partial(PetscSolver, name, defaults, given)}
