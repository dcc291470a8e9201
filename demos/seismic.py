"""Infer the wave speeds under the ground from seismograms, with their uncertainty.

Without --data, the ground is a small invented one. With it, it is 4 by 2 km of Marmousi-II below the water (Martin,
Wiley and Marfurt, The Leading Edge 25, 2006; reduced by D. Köhn). The data come from a finer mesh, and have noise.
Marmousi's top lets waves out, as the water above it would.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem, mesh
from matplotlib.figure import Figure
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="the folder of marmousi_II_marine.vp and the other five files")
parser.add_argument("--output", type=Path, default="results", help="the folder for the results")
parser.add_argument(
    "--frequency", type=float, default=3.5, help="the wavelet's peak, in Hz; the mesh follows it"
)
parser.add_argument("--steps", type=int, default=30, help="of L-BFGS in each band")
parser.add_argument("--budget", type=int, default=64, help="Hessian products for the uncertainty")
args, world = parser.parse_args(), MPI.COMM_WORLD
comm = ib.groups(world.size if world.size <= 16 else 1)  # each rank takes whole sources
width, depth, duration = (4000, 2000, 4.0) if args.data else (1600, 800, 2.0)
x, z = np.linspace(0, width, width // 20 + 1), np.linspace(0, -depth, depth // 20 + 1)


def ground(size: float) -> mesh.Mesh:
    cells = np.ceil([width / size, depth / size]).astype(int)
    return mesh.create_rectangle(comm, [[0, -depth], [width, 0]], cells, mesh.CellType.quadrilateral)


def grids(name: str) -> list[np.ndarray]:
    """vp, vs and the density, by x and z."""
    if args.data:
        files = (args.data / f"marmousi_II_{name}.{each}" for each in ("vp", "vs", "rho"))
        return [
            np.fromfile(each, "<f4").reshape(500, 174)[150 : 150 + len(x), 23 : 23 + len(z)] for each in files
        ]
    lenses = np.exp(-((np.hypot((x[:, None, None] - [550, 1050]) / 2, z[:, None] + [200, 350]) / 90) ** 4))
    vs = (1000 - 0.8 * z) * (1 + (name == "marine") * lenses @ [-0.15, 0.2])
    return [1.8 * vs, vs, np.full(vs.shape, 2000.0)]


raster = fem.functionspace(ground(20), ("Lagrange", 1))
truth, start = (
    ib.Medium(vp=vp, vs=vs, density=density)
    for vp, vs, density in (
        [ib.from_grid(raster, each, x=x, y=z) for each in grids(n)] for n in ("marine", "smooth2")
    )
)
wavelet, times = ib.ricker(args.frequency), np.arange(0, duration, 0.016)
sources = [ib.PointForce([place, -20], [0, -1], wavelet) for place in np.linspace(100, width - 100, 16)]
# Receivers within 200 m of a source are left out: their traces would depend on the mesh.
shot, place = np.nonzero(np.abs(np.subtract.outer([each.place[0] for each in sources], x[1::2])) > 200)
receivers = ib.Points(np.outer(x[1::2][place], [1, 0]), sources=shot)
survey = {
    "sources": sources,
    "receivers": receivers,
    "times": times,
    "absorbing": "all" if args.data else "sides",
}
size = 0.38 * grids("smooth2")[1].min() / args.frequency  # a little under the shortest wavelength

clean = ib.ElasticWaves(ground(size / 1.5), truth, **survey, headroom=1)()
std = 0.05 * np.sqrt(np.mean(clean**2, axis=(1, 2), keepdims=True))
traces = clean + std * np.random.default_rng(0).standard_normal(clean.shape)

model = ib.ElasticWaves(ground(size), start, **survey)
space = fem.functionspace(ground(size / 2.5), ("Lagrange", 1))
prior = ib.JointPrior(start.prior(space, length=120, anisotropy=np.diag([4.0, 1.0]), density_std=0.05))
result = None
for share in (0.3, 0.45, 0.65, 0.9, 1.3, 1.8, 2.5):  # of the peak frequency
    band = model.band(share * args.frequency)
    posterior = ib.Posterior(prior, band, band.noise(traces, std=std))
    result = ib.find_map(posterior, start=result, stop_after=args.steps)
result = ib.laplace(posterior, start=result, stop_after=0, budget=args.budget)

pixels, before, after = np.dstack(np.meshgrid(x, z)).reshape(-1, 2), model(), model(result.map.point)
fields = {"true vs": truth.vs, "start": start.vs, "MAP point": result.map.point["vs"]}
fields["standard deviation of log vs, at most"] = result.untransformed().std()["vs"]
images = {name: ib.evaluate(field, pixels).reshape(len(z), -1) for name, field in fields.items()}
true, first, found, spread = images.values()
errors = [np.linalg.norm((each - true)[z >= -1000]) for each in (first, found)]
misfits = [np.sum(((each - traces) / std) ** 2) / 2 for each in (before, after)]
numbers: dict[str, Any] = {
    "misfit_reduction": 1 - misfits[1] / misfits[0],
    "vs_error_reduction": 1 - errors[1] / errors[0],
}
numbers["std_of_log_vs_by_depth"] = [round(float(each.mean()), 4) for each in np.array_split(spread, 5)]
ib.save(args.output, result, title="Wave speeds", numbers=numbers)

if world.rank == 0:
    figure = Figure(figsize=(13, 10), layout="constrained")
    *maps, left, right = figure.subplots(3, 2).flat
    for axes, (name, image) in zip(maps, images.items(), strict=True):
        colours = {"cmap": "magma"} if image is spread else {"clim": (true.min(), true.max())}
        figure.colorbar(axes.pcolormesh(x, z, image, **colours), label="m/s" * (image is not spread))
        axes.set(title=name, xlabel="x, m", ylabel="z, m", aspect="equal")
    for axes, name, predicted in ((left, "before", before), (right, "after", after)):
        for row in np.flatnonzero(shot == 4)[:: len(x) // 20]:
            both = width / 14 * np.array([traces[row, 1], predicted[row, 1]]) / np.abs(traces[row, 1]).max()
            axes.set_prop_cycle(color="kr")
            axes.plot(times, receivers.points[row, 0] + both.T, linewidth=0.7)
        axes.set(
            title=f"vertical traces {name}: data (black) and model",
            xlabel="time, s",
            ylabel="x, m",
        )
    figure.savefig(args.output / "seismic.png")
    print(result, *(f"  {name:28}{value}" for name, value in numbers.items()), sep="\n")
