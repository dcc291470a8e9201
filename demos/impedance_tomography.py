"""Find plastic and metal objects in a water tank, from the voltages on its 32 electrodes.

The files are those of the Kuopio Tomography Challenge 2023 (doi:10.3934/ammc.2024009). Without them, the demo
simulates a plastic bar and a metal disc. In classes.npy, 0 is water, 1 plastic and 2 metal; row 0 is the top.
"""

import argparse
from pathlib import Path

import numpy as np
import scipy.ndimage
from dolfinx import fem
from mpi4py import MPI

import infdim_bayes as ib

RADIUS, PIXEL = 0.115, 0.23 / 256  # in metres
LEAST_AREA = 2e-4  # of an object, in square metres
RTOL = 1e-4


def posterior(tank: ib.Domain, data: ib.ElectrodeData, reference: ib.ElectrodeData) -> ib.Posterior:
    """Return the posterior of the contrast (sigma - water's) / (sigma + water's), and of the water's own drift."""
    Q = fem.functionspace(tank.mesh, ("Lagrange", 1))
    model = ib.ElectrodeModel(tank, Q, reference.currents, reference.patterns, quantity="contrast")

    def std(x: np.ndarray) -> np.ndarray:  # which falls in the last 2 cm, since no object touches the wall
        return 1 - 0.6 * np.clip(1 + (np.hypot(x[0], x[1]) - RADIUS) / 0.02, 0, 1) ** 2

    # One level field, so that there is always water between plastic and metal.
    level, contrasts = ib.MaternPrior(Q, std=std, length=0.08), {"plastic": -0.999, "water": 0, "metal": 0.99}
    prior = {
        "conductivity": ib.LevelSet(level, contrasts, thresholds=[-2, 2], width=0.1, separation=10),
        "background": ib.Gaussian(0, 0.1**2),
    }
    # The instrument's errors depend on the load, so they average out less than noise would.
    return ib.difference_imaging(prior, model, data, reference, weight=1 / 6)


def classes_of(best: ib.MapResult) -> np.ndarray:
    """Return the challenge's class at each of its pixels, for solid objects of the least area or more."""
    axis = PIXEL * (np.arange(256) - 127.5)
    materials = best.materials().most_probable(np.stack(np.meshgrid(axis, -axis), axis=-1))
    classes = np.zeros(materials.shape, np.uint8)
    for number, material in ((1, 0), (2, 2)):
        objects = scipy.ndimage.label(scipy.ndimage.binary_fill_holes(materials == material))[0]
        areas = PIXEL**2 * np.bincount(objects.ravel())
        classes[(objects > 0) & (areas[objects] > LEAST_AREA)] = number
    return classes


def simulate() -> list[ib.ElectrodeData]:
    """Return noisy data and their reference from a finer mesh. Between them the water and the contacts drift."""
    tank, rng, ones = ib.circular_tank(MPI.COMM_SELF, edges=5), np.random.default_rng(0), np.eye(32)
    currents = np.hstack([(ones - np.roll(ones, step, 0))[:, ::2] for step in (2, 6, 14)])
    patterns = (ones - np.roll(ones, 1, 0))[:, :31]
    model = ib.ElectrodeModel(tank, fem.functionspace(tank.mesh, ("DG", 0)), currents, patterns)

    def objects(x: np.ndarray) -> np.ndarray:
        is_bar = (abs(x[0] + 0.04) < 0.015) & (abs(x[1] - 0.01) < 0.045)
        return 4.0 * (np.hypot(x[0] - 0.04, x[1] + 0.03) < 0.025) - 7.0 * is_bar

    drifted = {"conductivity": objects, "background": 0.03, "contact": 0.1 * rng.standard_normal(32)}
    return [ib.ElectrodeData(currents, patterns, rng.normal(model(m), 2e-4)) for m in (drifted, 0.0)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--data", type=Path, help="the measurements, such as data1.mat; those that are NaN are left out")
    option("--reference", type=Path, help="those of water alone, such as ref.mat")
    option("--mesh", type=Path, help="such as Mesh_sparse.mat (default: a mesh of the same tank)")
    option("--output", type=Path, default="results", help="the folder for the results")
    option("--draws", type=int, default=400, help="of the materials, for their probabilities")
    args, world = parser.parse_args(), MPI.COMM_WORLD
    if (args.data is None) != (args.reference is None):
        parser.error("--data and --reference go together")
    comm = ib.groups(world.size)  # the mesh is small, so each rank has all of it

    tank = ib.read_ktc_mesh(args.mesh, comm) if args.mesh else ib.circular_tank(comm)
    data, reference = (
        (ib.read_ktc(args.data), ib.read_ktc(args.reference, reference=True)) if args.data else simulate()
    )
    try:
        best = ib.find_map(posterior(tank, data, reference), rtol=RTOL)
    except ib.ConvergenceError as error:  # the summary then says that it has not converged
        best = error.result
    classes = classes_of(best)
    if world.rank == 0:
        args.output.mkdir(parents=True, exist_ok=True)
        np.save(args.output / "classes.npy", classes)

    result, materials = best, best.materials()
    ib.plot(materials, args.output / "probabilities.png")  # in case the job is ended before the next
    numbers = {"readings": int(np.isfinite(data.voltages - reference.voltages).sum())}
    try:
        gaussian = ib.laplace(best.posterior, start=best, rtol=RTOL, stop_after=100)
        result, materials = gaussian, gaussian.materials(draws=args.draws)
    except ib.SolveError as error:
        numbers["warning"] = f"these are the materials of the MAP point, with no uncertainty, since {error}"
    ib.plot(materials, args.output / "probabilities.png")
    ib.save(args.output, result, title="Objects in the tank", numbers=numbers)
    if world.rank == 0:
        print(result, materials, numbers.get("warning", ""), sep="\n")
