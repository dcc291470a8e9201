"""The complete electrode model, as a model of the conductivity and the contact impedances."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, Self

import numpy as np
from dolfinx import fem
from dolfinx.mesh import exterior_facet_indices
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.errors import InputError
from infdim_bayes.extend import Array, Counts, FieldSpace, Forward, Model, Prior, compose
from infdim_bayes.fem.domain import Domain, Group
from infdim_bayes.physics.impedance.forward import Body, ElectrodeMap, Survey
from infdim_bayes.physics.impedance.network import Network
from infdim_bayes.runtime.checks import finite_array, positive_number, require_spelling, whole_number
from infdim_bayes.runtime.collectives import all_ranks, require_same

PARTS = ("conductivity", "background", "contact")
IMBALANCE = 1e-4
"""The currents of an injection may miss a sum of zero by this fraction of the largest, as rounded numbers do."""


class ElectrodeModel(Model):
    """The voltages on a body's electrodes, by the complete electrode model (Somersalo, Cheney and Isaacson, 1992).

    The potential solves div(sigma grad u) = 0. On electrode l, u + z_l sigma du/dn = U_l, and the given current passes;
    elsewhere none does. One factorisation and a solve for each electrode give all data and their whole Jacobian.

    The parameter is a field m, which gives the factor sigma / `conductivity`. Or it is a dict with any of these parts:

    - "conductivity": that field.
    - "background": the logarithm of a further factor on sigma, which is the same everywhere.
    - "contact": for each electrode, the logarithm of the factor z / `contact`.

    Args:
        domain: The body, in 2D or 3D, with a group of boundary facets for each electrode.
        parameter: The space of m: scalar Lagrange elements, continuous or not.
        currents: The current into each electrode (rows), for each injection (columns). Each column sums to zero.
        patterns: The factor on each electrode's potential (rows), for each reading (columns). The potentials have
            the mean zero. By default, each is read.
        quantity: "log" if that factor is exp(m). "contrast" if it is (1 + m) / (1 - m), so that m runs from -1 in an
            insulator to 1 in a perfect conductor. The data are then more nearly linear in m, and a cell that an
            interface cuts gets the Maxwell Garnett mixture of its materials.
        conductivity: That of the body where m is zero. In 2D it is the conductivity times the depth.
        contact: The contact impedance: one number, or one for each electrode. By default, that of a layer of the
            body which is a thousandth of its diameter thick.
        electrodes: The group of each electrode. By default all groups of facets, in the order of their tags.
        degree: That of the potential's Lagrange elements.

    Raises:
        InputError: If the electrodes overlap or are not on the boundary, an array does not fit their number, or the
            currents do not sum to zero.
    """

    def __init__(
        self,
        domain: Domain,
        parameter: fem.FunctionSpace,
        currents: ArrayLike,
        patterns: ArrayLike | None = None,
        *,
        quantity: Literal["log", "contrast"] = "log",
        conductivity: float = 1.0,
        contact: ArrayLike | None = None,
        electrodes: Sequence[Group] | None = None,
        degree: int = 1,
    ) -> None:
        facets, field = _facets(domain, electrodes), FieldSpace(parameter, "parameter")
        if parameter.mesh is not domain.mesh or not field.is_nodal or len(parameter.value_shape):
            raise InputError("parameter must be a space of scalar Lagrange elements on the domain's mesh")
        if quantity not in ("log", "contrast"):
            raise InputError(f"quantity must be 'log' or 'contrast', not {quantity!r}")
        self.currents = _columns("currents", currents, len(facets))
        self.patterns = _columns(
            "patterns", np.eye(len(facets)) if patterns is None else patterns, len(facets)
        )
        sums = self.currents.sum(axis=0)
        if len(bad := np.flatnonzero(np.abs(sums) > IMBALANCE * np.abs(self.currents).max(axis=0))):
            raise InputError(
                f"the currents of injection {bad[0]}, from 0, sum to {sums[bad[0]]:g} and not to zero"
            )
        conductivity = positive_number("conductivity", conductivity)
        contact = finite_array(
            "contact", 1e-3 * domain.diameter / conductivity if contact is None else contact
        )
        if contact.shape not in ((), (len(facets),)) or contact.min() <= 0:
            raise InputError(f"contact must be one positive number, or {len(facets)}: one for each electrode")
        contact = np.broadcast_to(contact, len(facets))
        settings = [self.currents.ravel(), self.patterns.ravel(), contact, np.array([conductivity])]
        require_same(field.comm, "the currents, patterns and impedances", np.concatenate(settings))
        self.counts = Counts()
        network = Network(domain.mesh, facets, whole_number("degree", degree, 1), self.counts)
        conductances = network.conductances(conductivity, contact)
        self.body = Body(network, conductances, network.interpolation(field), quantity == "contrast")
        self.mask = np.ones((self.currents.shape[1], self.patterns.shape[1]), bool)
        self.data_shape = self.mask.shape

    def only(self, rows: ArrayLike) -> Self:
        """Return the model of some of the readings, as a flat list.

        Args:
            rows: A mask of the shape (injections, patterns), which is true for the readings to keep.

        Returns:
            A model that shares its solver and its counts with this one.

        Raises:
            InputError: If the mask has another shape, or keeps nothing.
        """
        mask, other = np.asarray(rows), copy.copy(self)
        if mask.dtype != bool or mask.shape != self.mask.shape or not (mask & self.mask).any():
            raise InputError(f"rows must be a mask of the shape {self.mask.shape} that keeps some readings")
        other.mask, other.data_shape = mask & self.mask, (-1,)
        return other

    def of_transfers(self, conductances: Array, survey: Survey) -> Self:
        """Return the model of the independent numbers that a survey measures, as `difference_imaging` needs it.

        Args:
            conductances: Those of the branches, where the parameter is zero.
            survey: The readings.

        Returns:
            The model whose data are the upper triangle of the survey's transfer matrix.
        """
        other = copy.copy(self)
        other.body = self.body._replace(conductances=conductances)
        other.currents, other.patterns = survey.basis[:, : survey.shape[0]], survey.basis
        other.mask, other.data_shape = np.triu(np.ones(survey.shape, bool)), (-1,)
        return other

    @property
    def known_parts(self) -> frozenset[str]:
        return frozenset(PARTS)

    def refuse_mistaken_parts(self, unused: Collection[str]) -> None:
        require_spelling(unused, PARTS, {"sigma": "conductivity", "z": "contact"})

    def _map(self, given: Collection[str] | None) -> ElectrodeMap:
        """Return the map of the field alone, or of this model's parts among the `given` ones."""
        if given is not None and self.known_parts.isdisjoint(given):
            raise InputError(f"the electrode model's parts are {list(PARTS)}, not {list(given)}")
        return ElectrodeMap(self.body, Survey.of(self.currents, self.patterns, self.mask), given)

    def bind(self, prior: Prior) -> Forward:
        return compose(self._map(prior.space.parts if prior.space.has_parts else None), prior)

    def __call__(self, parameter: ParameterLike) -> Array:
        """Solve for the voltages. All ranks call this together.

        Args:
            parameter: The field m, or a dict with any of the parts.

        Returns:
            An array of the shape (injections, patterns), or a flat one for a model from `only`.

        Raises:
            InputError: If a part is misspelt or of the wrong size.
            SolveError: If a conductivity is not positive and finite.
        """
        if isinstance(parameter, Mapping):
            self.refuse_mistaken_parts(parameter.keys() - self.known_parts)
        forward = self._map(parameter if isinstance(parameter, Mapping) else None)
        with forward.at(forward.space.unwrap(parameter, "the parameter")) as here:
            return here.value.reshape(self.data_shape)


def _facets(domain: Domain, groups: Sequence[Group] | None) -> list[np.ndarray]:
    """Return this rank's facets of each electrode."""
    if not isinstance(domain, Domain) or domain.mesh.topology.dim < 2:
        raise InputError("domain must be a Domain in 2D or 3D, whose groups of facets are the electrodes")
    if groups is None:
        groups = [tag for dim, tag in sorted(domain.counts) if dim == domain.facet_tags.dim]
    if not isinstance(groups, Sequence | np.ndarray) or isinstance(groups, str) or len(groups) < 2:
        raise InputError(f"there must be a list of two electrodes at least, not {groups!r}")
    topology = domain.mesh.topology
    boundary, owned = exterior_facet_indices(topology), topology.index_map(topology.dim - 1).size_local
    facets, free = [domain.facets(group) for group in groups], boundary
    for group, each in zip(groups, facets, strict=True):
        if not all_ranks(domain.mesh.comm, np.isin(each[each < owned], free).all()):
            raise InputError(
                f"the electrode {group!r} overlaps another, or is not on the boundary; list them in electrodes="
            )
        free = np.setdiff1d(free, each)
    return facets


def _columns(name: str, values: ArrayLike, electrodes: int) -> Array:
    """Return a matrix with a row for each electrode. A flat list is one column."""
    matrix = finite_array(name, values)
    if matrix.ndim not in (1, 2) or len(matrix) != electrodes:
        raise InputError(
            f"{name} must have a row for each of the {electrodes} electrodes, but has the shape "
            f"{matrix.shape}"
        )
    if not np.ptp(matrix, axis=0).any():
        raise InputError(f"{name} are the same on all electrodes, but only differences between those count")
    return matrix.reshape(electrodes, -1)
