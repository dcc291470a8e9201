"""Find the materials of a hidden target, and where they are, from the microwaves that it scatters.

The field u solves -div grad u - k^2 eps u = 0, and the permittivity eps is unknown everywhere within the reach. A
smooth image comes first, from low to high frequency. Level sets then start from it, with as many materials as the data
need. With --data, those are TM measurements of the Institut Fresnel. Without it, they are simulated for a square of
plastic (2.6) in an ellipse of foam (1.4).
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.cluster.vq import kmeans

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
option = parser.add_argument
option("--data", type=Path, help="a Fresnel file of either series, such as FoamDielExtTM.exp")
option("--output", type=Path, default="results", help="the folder for the results")
option("--polarization", "--polarisation", help="overrides the file's name and header; by default TM")
option("--reach", type=float, default=0.1, help="of the target from the axis, along x and y, in metres")
option("--highest", type=float, default=12, help="leave out higher frequencies, in GHz")
option("--cell", type=float, default=0.002, help="the size of the permittivity's cells, in metres")
option("--draws", type=int, default=1000, help="of the posterior, from which the intervals come")
args, world = parser.parse_args(), MPI.COMM_WORLD
comm = ib.groups(world.size)  # each rank takes whole frequencies


def fields(corners: np.ndarray, cell: float, element: tuple = ("Lagrange", 1)) -> fem.FunctionSpace:
    counts = np.ceil((corners[1] - corners[0]) / cell).astype(int).tolist()
    return fem.functionspace(mesh.create_rectangle(comm, corners, counts), element)


def level(data: np.ndarray) -> np.ndarray:
    """The root mean square at each frequency."""
    return np.sqrt(np.nanmean(np.abs(data) ** 2, axis=(1, 2), keepdims=True)) + np.zeros(data.shape)


def target(x: np.ndarray) -> np.ndarray:
    is_foam = np.hypot((x[0] - 0.01) / 0.04, x[1] / 0.03) < 1
    return np.where(np.maximum(abs(x[0] - 0.02), abs(x[1] - 0.005)) < 0.012, 2.6, np.where(is_foam, 1.4, 1.0))


def stop(reason: str) -> None:
    sys.exit(f"{args.data}: {reason}" if world.rank == 0 else 0)


polarization = "TM"
if args.data:
    data = ib.read_fresnel(args.data, polarization=args.polarization, default="TM")
    if data.polarization == "TE":
        stop("the file is TE, and the model is that of TM waves")
    if data.is_polarization_assumed:
        polarization = "TM, assumed: neither the file's name nor its header states it"
    frequencies, antennas, values = data.frequencies, (data.sources, data.receivers), data.values
else:
    frequencies, turns = np.array([2e9, 4e9, 6e9, 8e9]), np.arange(48) * np.pi / 24
    antennas = ib.LineAntennas.on_a_circle(1.0, turns[::6]), ib.LineAntennas.on_a_circle(1.0, turns + 0.06)
    fine = fields(np.array([[-0.03, -0.03], [0.05, 0.03]]), 0.0005, ("DG", 0))
    values = ib.MediumScattering(fine, frequencies, *antennas, resolution=14)(target)
    values += 0.05 * level(values) * (np.random.default_rng(0).standard_normal((*values.shape, 2)) @ [1, 1j])
is_used = frequencies <= max(1e9 * args.highest, frequencies[0])
frequencies, values = frequencies[is_used], values[is_used]
is_measured, band, bands = np.isfinite(values), np.indices(values.shape)[0], len(frequencies)
std, weight = 0.2 * level(values), 40 * bands / is_measured.sum()  # until there is a residual


def posterior(prior: ib.extend.Prior, rows: np.ndarray = is_measured, doubt: float = 1.0) -> ib.Posterior:
    """The calibration is unknown too. The errors of the gains are partly the same at all frequencies."""
    gains = (0.08 * doubt) ** 2 * np.kron(1 + np.eye(bands), np.eye(2))
    parts = {
        "permittivity": prior,
        "gain": ib.Gaussian(np.zeros((bands, 2)), gains),
        "loss": ib.Gaussian(0.0, std=0.05 * doubt),
        "axis": ib.Gaussian(np.zeros(2), std=0.002),
    }
    return ib.Posterior(parts, model.only(rows), ib.ComplexNoise(values[rows], std=std[rows]), weight=weight)


def search(problem: ib.Posterior, start: Any, steps: int, rtol: float = 1e-6) -> ib.MapResult:
    """Each search only prepares the next, so one that stalls gives its last iterate."""
    try:
        return ib.find_map(problem, start=start, rtol=rtol, stop_after=steps)
    except ib.ConvergenceError as error:
        return error.result


def smooth_image(added: range, start: Any = None) -> dict:
    """Add the frequencies in turn, so that no phase is ever off by half a cycle."""
    prior = ib.Positive(ib.MaternPrior(space, std=0.8, length=0.04, mean=np.log(0.2)), lower=0.8)
    for highest in added:
        start = search(posterior(prior, is_measured & (band <= highest)), start, 3 if start else 6)
    return start.point


def with_materials(count: int, image: dict) -> tuple[ib.MapResult, float]:
    """Fit air and so many materials, from the image's clusters. The misfit is that of the pure materials."""
    logs = np.log(image["permittivity"].x.array.clip(1))
    guesses = np.exp(kmeans(logs, np.linspace(0, np.quantile(logs, 0.99) or logs.max(), count + 1))[0][1:])
    unknown = {f"material {n + 1}": ib.Gaussian(each, std=(each - 1) / 2) for n, each in enumerate(guesses)}
    prior = ib.LevelSet(ib.MaternPrior(space, std=1, length=0.05), {"air": 1.0} | unknown)
    found = (fit := search(posterior(prior), image, 15, rtol=0.01)).materials()
    offsets = args.cell / 3 * (np.indices((3, 3)).T.reshape(9, 1, 2) - 1)
    around = found.most_probable(space.tabulate_dof_coordinates()[:, :2] + offsets, outside="nearest")
    pure = fit.point | {"permittivity": found.values[0, around].mean(axis=0)}
    return fit, np.nansum(np.abs((values - model(pure)) / std) ** 2)


def relative_residual(point: Any, rows: np.ndarray, limit: float) -> float:
    """Its median over the frequencies. Beyond the limit, the model is wrong for these data."""
    residual = values.copy()
    residual[rows] -= model.only(rows)(point)
    if (miss := np.median((level(residual) / level(values))[rows])) > limit:
        causes = "is it metal or beyond --reach, or is the file TE or without low frequencies?"
        stop(f"the best dielectric misses {miss:.0%} of the field; {causes}")
    return miss


def report(result: ib.Result, found: ib.Materials, rival: ib.Materials, intervals: str) -> None:
    """Write the materials, with intervals that are widened by their distance from the rival's."""
    own, other = found.table()[1:], rival.table()[1:]
    table = own[["name"]].copy()
    for name, key in (("permittivity", "value"), ("area", "area")):
        below, above = (
            np.hypot(own[key + end] - own[key], other[key] - own[key]) for end in ("_lower", "_upper")
        )
        table[name], table[f"{name}_interval"] = (
            own[key],
            np.c_[(own[key] - below).clip(0), own[key] + above].tolist(),
        )
    materials = table.sort_values("permittivity").to_dict("records")
    remarks = {"intervals": intervals, "polarization": polarization, "relative_residual": miss}
    if world.rank == 0:
        print(*materials, *(f"{name}: {each}" for name, each in remarks.items()), sep="\n", flush=True)
    numbers = {"materials": materials, **remarks, "frequencies": frequencies.tolist()}
    ib.save(args.output, result, title="Permittivity of the target", numbers=numbers)
    ib.plot(found, args.output / "probabilities.png")


# 1. The long waves show where the target is. The short ones are then solved in a box around it alone.
long = max(sum(frequencies <= 4e9), 1)
space = fields(args.reach * np.array([[-1, -1], [1, 1]]), 2 * args.cell)
model = ib.MediumScattering(space, frequencies, *antennas, densest=4)
image = smooth_image(range(long))
relative_residual(image["permittivity"], is_measured & (band < long), limit=0.5)
contrast = image["permittivity"].x.array - 1
places = space.tabulate_dof_coordinates()[contrast >= min(0.15, contrast.max() / 3), :2]
space = fields(np.array([places.min(axis=0) - 0.008, places.max(axis=0) + 0.008]), args.cell)
model = ib.MediumScattering(space, frequencies, *antennas)
image["permittivity"] = ib.transfer(image["permittivity"], space)
image = smooth_image(range(min(long, bands - 1), bands), image)

# 2. The errors are not white: the residual fills only part of its spectrum, and that part is the weight of the data.
# Errors that a fit absorbs leave no residual, so no frequency counts as more than 50 readings of 5 %.
residual = values - model(image)
power = np.abs(np.fft.fftn(np.nan_to_num(residual / level(residual)))) ** 2
weight = min(power.mean() ** 2 / np.mean(power**2), 50 * bands / is_measured.sum())
std = np.maximum(level(residual), 0.05 * level(values))

# 3. The sharp materials are written at once, so that nothing that follows can lose them.
best = ib.choose_materials(with_materials, image)
miss = relative_residual(best.point, is_measured, limit=0.4)
report(best, best.materials(), best.materials(), "none yet: these are the materials of the best fit")

# 4. The form of the calibration is a guess too, so the intervals also allow for the answer with the nominal one.
try:
    result = ib.laplace(best.posterior, start=best, rtol=0.01, tolerance=0.05, stop_after=150)
    found = result.materials(draws=args.draws)
    nominal = search(posterior(best.posterior.prior.parts["permittivity"], doubt=0.01), result.map, 5)
except ib.SolveError as error:
    report(best, best.materials(), best.materials(), f"none, since {error}")
else:
    report(result, found, nominal.materials(), f"95 %; the draws: {found.diagnosis}")
