"""Observations from arrays and from fields."""

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from infdim_bayes.core.likelihoods.censored import Censored, with_limits
from infdim_bayes.core.sensors import Points, Sensors
from infdim_bayes.errors import InputError
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.fem.forms import MatrixForm
from infdim_bayes.fem.geometry.interpolation import value_size
from infdim_bayes.fem.geometry.node_order import order_by_x_last
from infdim_bayes.io.observations.read import Observations
from infdim_bayes.runtime.checks import finite_array, measured_array, positive_number, real_array


def drop_missing[S: Sensors](
    sensors: S, values: ArrayLike, *, std: ArrayLike | None = None, nodata: ArrayLike | None = None
) -> Observations[S]:
    """Keep the rows whose value is not NaN, masked, or a mark for a missing value.

    Args:
        sensors: `Points` or `Functionals`, with a row for each value.
        values: The readings, which may be `Censored`.
        std: The standard deviation of the noise: one number, or one for each row.
        nodata: The marks for missing values, as for `read_observations`.

    Returns:
        The sensors, the values and the noise of the rows that are kept.

    Raises:
        InputError: If the lengths differ, no row is left, or a row that is kept has a number that is not finite.
    """
    sides = np.zeros(len(sensors), np.int8)
    if isinstance(values, Censored):
        sides, limits = values.sides, values.numbers
        readings = np.where(sides, limits, measured_array("values", np.where(sides, np.nan, limits), nodata))
    else:
        readings = measured_array("values", values, nodata)
    noise = None if std is None else real_array("std", std)
    if readings.shape != (len(sensors),) or (noise is not None and noise.shape not in ((), readings.shape)):
        raise InputError(
            f"values, and std unless it is one number, need one entry for each of {len(sensors)} sensors"
        )
    keep = ~np.isnan(readings)
    if noise is not None:
        noise = finite_array("std", np.broadcast_to(noise, keep.shape)[keep])
    kept = with_limits(finite_array("values", readings[keep]), sides[keep])
    return Observations(sensors[keep], kept, noise, int(np.sum(~keep)))


def observe_field(
    field: fem.Function,
    *,
    std: float | None = None,
    noise_density: float | None = None,
    time: float | None = None,
    source: int | None = None,
    nodata: ArrayLike | None = None,
) -> Observations[Points]:
    """Turn a measured field, on any mesh, into one reading for each node and component that is not NaN.

    All ranks call this together, and each gets all readings, in an order that does not depend on the ranks.

    Args:
        field: A continuous Lagrange field, or one that is constant on each cell.
        std: The standard deviation of each nodal value, as for the pixels of an image.
        noise_density: Instead of `std`, the intensity of white noise. The misfit is then about the integral of the
            squared residual over twice its square, so the information does not grow with the field's mesh.
        time: When the field was measured, for a transient model.
        source: Which source it belongs to, counting from 0.
        nodata: The marks for missing values, as for `read_observations`.

    Returns:
        Point sensors at the nodes, with their values and noise.

    Raises:
        InputError: If the field has another kind of element, or both `std` and `noise_density` are given.
    """
    if not isinstance(field, fem.Function) or (std is not None and noise_density is not None):
        raise InputError("observe_field takes a Function, and one of std and noise_density at most")
    space = FieldSpace(field.function_space, "the field's space")
    functions, size = space.functions, value_size(space.functions)
    element = functions.ufl_element()
    if not space.is_nodal or (element.discontinuous and element.degree):
        raise InputError(
            "observe_field takes a continuous Lagrange field, or one that is constant on each cell"
        )
    u, v = ufl.TrialFunction(functions), ufl.TestFunction(functions)
    mass = MatrixForm(ufl.inner(u, v) * ufl.dx, space, space).assemble()
    volume = mass.multiply(np.ones((space.local_size, 1)))[:, 0]
    nodes = space.owned_nodes()
    columns = [np.arange(space.local_size) % size, field.x.array[: space.local_size], mass.diagonal(), volume]
    table = np.concatenate(space.comm.allgather(np.column_stack([nodes.repeat(size, axis=0), *columns])))
    table = table[order_by_x_last(table[:, :-4], ties=table[:, -4])]
    components, values, diagonal, volume = table[:, -4:].T
    noise: ArrayLike | None = std
    if noise_density is not None:
        # Lumping by the scaled diagonal (Hinton, Rock and Zienkiewicz, 1976) is positive at any degree.
        lumped_mass = diagonal * volume.sum() / diagonal.sum()
        noise = positive_number("noise_density", noise_density) / np.sqrt(lumped_mass)
    sensors = Points(table[:, :-4], times=time, sources=source, components=components if size > 1 else None)
    return drop_missing(sensors, values, std=noise, nodata=nodata)
