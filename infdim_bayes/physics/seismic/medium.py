"""An isotropic medium: its prior, and the material that its speeds make."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from scipy.spatial import KDTree

from infdim_bayes.core.distributions.base import FieldLike
from infdim_bayes.core.distributions.composite_priors import Positive
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, FieldSpace, Prior
from infdim_bayes.fem.evaluate import transfer
from infdim_bayes.fem.priors.elliptic import MaternPrior
from infdim_bayes.physics.seismic.solver.scheme import Material
from infdim_bayes.runtime.checks import positive_number
from infdim_bayes.runtime.collectives import all_ranks

PARTS = ("vs", "vp_over_vs", "density")
MIN_VP_OVER_VS = float(np.sqrt(4 / 3))
"""Below this ratio of the speeds, the bulk modulus is negative."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Medium:
    """An isotropic elastic medium. Each property is a number, a function of x, or a `Function` on any mesh.

    Attributes:
        vp: The speed of P waves.
        vs: The speed of S waves. The cells in which it is 0 hold water.
        density: The mass for each volume.
        qp: The quality factor of P waves in the solid, which is constant over the band. By default it is `qs`.
        qs: That of S waves. By default it is `qp`, and without either there is no attenuation.
        reference_frequency: The one at which the speeds hold, since attenuation makes them rise with the frequency.
            By default it is the mean frequency of the wavelets' energy.
        sea: The floor and the water that `under_water` puts above it.
    """

    vp: FieldLike
    vs: FieldLike
    density: FieldLike
    qp: FieldLike | None = None
    qs: FieldLike | None = None
    reference_frequency: float | None = None
    sea: "tuple[FieldLike, Medium] | None" = None

    def under_water(self, floor: FieldLike, *, vp: FieldLike, density: FieldLike) -> Self:
        """Put water above a sea floor. This medium's fields then need to cover only what lies below.

        Args:
            floor: Its last coordinate: a number, or a function of x. Faces of the mesh's cells must follow it.
            vp: The speed of sound in the water.
            density: The water's.

        Returns:
            The medium with its sea.
        """
        return replace(self, sea=(floor, Medium(vp=vp, vs=0.0, density=density)))

    def prior(
        self,
        space: fem.FunctionSpace,
        *,
        length: FieldLike,
        std: float = 0.15,
        ratio_std: float = 0.03,
        density_std: float | None = None,
        **options: Any,
    ) -> dict[str, Prior]:
        """Make priors whose median is this medium, and whose every draw is a valid one.

        log vs, log(vp / vs - sqrt(4 / 3)) and log density are independent Matern fields. Water is not inferred: at
        nodes where vs is 0, the fields have the median of the nearest node in the solid.

        Args:
            space: The function space of the fields, on any mesh that covers the solid.
            length: Their correlation length, as for `MaternPrior`.
            std: The relative spread of vs.
            ratio_std: That of vp / vs.
            density_std: That of the density. Without it, the density is not inferred.
            **options: Further arguments of `MaternPrior`.

        Returns:
            The priors of "vs", "vp_over_vs" and perhaps "density".

        Raises:
            InputError: If vs or the density is not positive, or vp does not exceed sqrt(4 / 3) vs.
        """
        fields = FieldSpace(space)

        def nodal(name: str, given: Any) -> Array:
            on_space = transfer(given, space) if isinstance(given, fem.Function) else given
            return fields.unwrap(on_space, name).array[:, 0]

        values = np.column_stack([nodal(name, getattr(self, name)) for name in ("vp", "vs", "density")])
        vp, vs, density = _without_water(space, values).T
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = vp / vs
        if fault := fault_in(fields.comm, vs, ratio, density):
            raise InputError(fault)

        def above(lower: float, name: str, median: Array, spread: float) -> Prior:
            """Return a shifted log-normal prior whose relative spread is `spread`, to first order."""
            spreads = positive_number(name, spread) * median / (median - lower)
            mean, spreads = (fields.wrap(each, name) for each in (np.log(median - lower), spreads))
            gaussian = MaternPrior(
                space, std=spreads if lower else spread, length=length, mean=mean, **options
            )
            return Positive(gaussian, lower)

        priors = {
            "vs": above(0, "std", vs, std),
            "vp_over_vs": above(MIN_VP_OVER_VS, "ratio_std", ratio, ratio_std),
        }
        return priors | ({"density": above(0, "density_std", density, density_std)} if density_std else {})


def _without_water(space: fem.FunctionSpace, values: Array) -> Array:
    """Replace the rows of vp, vs and the density in which vs is 0 by that of the nearest node in the solid."""
    comm, is_water = space.mesh.comm, values[:, 1] == 0
    if all_ranks(comm, not is_water.any()) or all_ranks(comm, is_water.all()):
        return values
    x = space.tabulate_dof_coordinates()[: len(values)]
    solid = np.concatenate(comm.allgather(np.hstack([x, values])[~is_water]))
    solid = solid[np.lexsort(solid[:, :3].T)]  # so that ties do not depend on the ranks
    values[is_water] = solid[KDTree(solid[:, :3]).query(x[is_water])[1], 3:]
    return values


def fault_in(comm: MPI.Comm, vs: Array, ratio: Array, density: Array) -> str | None:
    """Say what is wrong with a medium on any rank, or return None. Collective."""
    for values, least, text in (
        (vs, 0.0, "vs must be positive everywhere in the solid"),
        (ratio, MIN_VP_OVER_VS * (1 - 1e-12), "vp must exceed sqrt(4 / 3) vs everywhere"),
        (density, 0.0, "the density must be positive everywhere"),
    ):
        if not all_ranks(comm, (np.isfinite(values) & (values > least)).all()):
            return text
    return None


def material_of(vs: Any, ratio: Any, density: Any) -> Material:
    """Return the P and the shear modulus, the density and the impedances. The arguments are arrays, or `Dual`."""
    impedance = density * vs
    return Material(impedance * vs * ratio * ratio, impedance * vs, density, impedance * ratio, impedance)


def chained(gradient: Material, vs: Any, ratio: Any, density: Any) -> list[Any]:
    """Return the gradient in the `PARTS` from that in the material, by the chain rule through `material_of`."""
    moduli = gradient.p_modulus * ratio * ratio + gradient.shear
    impedances = gradient.p_impedance * ratio + gradient.s_impedance
    return [
        density * (2 * vs * moduli + impedances),
        density * vs * (2 * vs * ratio * gradient.p_modulus + gradient.p_impedance),
        vs * (vs * moduli + impedances) + gradient.density,
    ]
