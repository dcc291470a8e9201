"""Infer the wave speeds under the sea floor from air-gun records, with their uncertainty. The wavelet is unknown too.

Without --data, the ground is a small invented one. With it, it is 4 by 2 km of Marmousi-II under its water (Martin,
Wiley and Marfurt, The Leading Edge 25, 2006; reduced by D. Köhn). The data come from a finer mesh, and have noise.
"""

import argparse
from collections.abc import Callable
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
parser.add_argument("--frequency", type=float, default=3.5, help="the guessed wavelet's peak, in Hz")
parser.add_argument(
    "--steps", type=int, default=10, help="of L-BFGS in each band, and up to 12 times as many at the end"
)
parser.add_argument("--budget", type=int, help="Hessian products, should the whole Hessian not fit")
args, world = parser.parse_args(), MPI.COMM_WORLD
comm, peak = ib.groups(world.size if world.size <= 12 else 1), args.frequency  # each rank takes whole guns
width, depth, sea, duration = (4000, 2000, 460, 4.5) if args.data else (1200, 600, 200, 2.4)
x, z = np.linspace(0, width, width // 20 + 1), np.linspace(0, -depth, depth // 20 + 1)


def rectangle(across: float, down: float) -> fem.FunctionSpace:
    """Bilinear functions on the ground, with cells of at most this size."""
    cells, corners = np.ceil([width / across, depth / down]).astype(int), [[0, -depth], [width, 0]]
    domain = mesh.create_rectangle(comm, corners, cells, mesh.CellType.quadrilateral)
    return fem.functionspace(domain, ("Lagrange", 1))


def section(size: float) -> mesh.Mesh:
    """Cells of this size at the sea floor, z = 0. They grow taller with depth, as the waves grow longer."""
    columns, below, above = np.ceil([width / size, depth / size / 1.3, sea / size]).astype(int)
    corners, kind = [[0, -below], [width, above]], mesh.CellType.quadrilateral
    domain = mesh.create_rectangle(comm, corners, [columns, below + above], kind)
    row = domain.geometry.x[:, 1]
    row[:] = row * np.where(row > 0, sea / above, depth / below * (1 - 0.3 * row / below) / 1.3)
    return domain


def medium(name: str) -> ib.Medium:
    if args.data:
        files = (args.data / f"marmousi_II_{name}.{each}" for each in ("vp", "vs", "rho"))
        grids = [np.fromfile(each, "<f4").reshape(500, 174)[150:351, 23:124] for each in files]
    else:
        lenses = np.exp(-((np.hypot((x[:, None, None] - [400, 800]) / 2, z[:, None] + [150, 300]) / 80) ** 4))
        beds = 0.04 * np.sin((z + 0.1 * x[:, None]) / 14)
        vs = (1100 - 0.8 * z) * (1 + (name == "marine") * (lenses @ [-0.15, 0.2] + beds))
        grids = [1.8 * vs, vs, np.full(vs.shape, 2000.0)]
    vp, vs, density = (ib.from_grid(raster, each, x=x, y=z) for each in grids)
    return ib.Medium(vp=vp, vs=vs, density=density).under_water(0, vp=1500, density=1010)


def waves(size: float, ground: ib.Medium, wavelet: Callable, **options: Any) -> ib.ElasticWaves:
    """Air guns near the surface, and on the floor a node every 100 m with two geophones and a hydrophone."""
    guns = [
        ib.PressureSource([at, sea - 10], 1, wavelet)
        for at in np.linspace(100, width - 100, 12 if args.data else 4)
    ]
    nodes = ib.Points(np.repeat([[at, 0] for at in x[2::5]], 3, axis=0), components=[0, 1, 2] * len(x[2::5]))
    return ib.ElasticWaves(section(size), ground, guns, nodes, times, quantity="velocity", **options)


def signature(t: np.ndarray) -> np.ndarray:
    """The true wavelet: stronger, later and lower than the guess, and with a bubble."""
    return 40 * (ib.ricker(0.95 * peak, 1.5 / peak)(t) - 0.6 * ib.ricker(0.7 * peak, 1.9 / peak)(t))


def rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=-1, keepdims=True))


raster, times, size = rectangle(20, 20), np.arange(0, duration, 0.06 / peak), 400 / peak
truth, start = medium("marine"), medium("smooth2")
clean = waves(size / 2, truth, signature)()
std = 0.05 * rms(clean)
traces = clean + std * np.random.default_rng(0).standard_normal(clean.shape)

model = waves(size, start, ib.ricker(peak), highest_frequency=2.2 * peak)
# Sediments are thinly bedded, so the prior is as rough as well logs are. That of vs has scales that no wave resolves.
beds = {"length": 120, "smoothness": 0.5, "anisotropy": np.diag([4.0, 1.0]), "density_std": 0.05}
prior = {
    name: start.prior(rectangle(1.4 * h, h), **beds)[name]
    for name, h in (("vs", 28), ("density", 56), ("vp_over_vs", 112))
}
prior = ib.JointPrior(prior | {"wavelet": model.wavelet_prior(traces, std=std)})


def posterior(share: float, point: Any) -> ib.Posterior:
    """That of the frequencies below this share of the peak. What the point does not fit of a trace counts as noise."""
    band = model.window().band(share * peak)
    residuals = (band.process(traces) - band(point)).reshape(*std.shape[:2], -1)
    return ib.Posterior(prior, band, band.noise(traces, std=np.maximum(std, rms(residuals))))


result, point = None, prior.mean
for share in (0.55, 0.9, 1.4, 2.1):
    result = ib.find_map(posterior(share, point), start=result, stop_after=args.steps)
    point = result.point
result = ib.laplace(
    posterior(2.1, point), start=result, rtol=0.1, stop_after=12 * args.steps, budget=args.budget
)

pixels = np.dstack(np.meshgrid(x, z)).reshape(-1, 2)
before, after = model(prior.mean), model(result.map.point)
fields = {"true vs": truth.vs, "start": start.vs, "MAP point": result.map.point["vs"]}
fields["standard deviation of log vs"] = (errors := result.untransformed().std())["vs"]
images = {name: ib.evaluate(field, pixels).reshape(len(z), -1) for name, field in fields.items()}
true, smooth, found, spread = images.values()
miss, upper = np.log(found / true), z >= -1000
numbers = {
    "misfit_reduction": 1 - np.sum(((after - traces) / std) ** 2) / np.sum(((before - traces) / std) ** 2),
    "vs_error_reduction": 1 - np.linalg.norm((found - true)[upper]) / np.linalg.norm((smooth - true)[upper]),
    "coverage": np.mean(np.abs(miss) <= 1.96 * spread),
    "std_of_log_vs_by_depth": [round(float(each.mean()), 4) for each in np.array_split(spread, 5)],
    "error_of_log_vs_by_depth": [round(rms(each.ravel()).item(), 4) for each in np.array_split(miss, 5)],
}
ib.save(args.output, result, title="Wave speeds", numbers=numbers)

if world.rank == 0:
    figure = Figure(figsize=(13, 10), layout="constrained")
    *maps, left, right = figure.subplots(3, 2).flat
    for axes, (name, image) in zip(maps, images.items(), strict=True):
        colours = {"cmap": "magma"} if image is spread else {"clim": (true.min(), true.max())}
        figure.colorbar(axes.pcolormesh(x, z, image, **colours), label="m/s" * (image is not spread))
        axes.set(title=name, xlabel="x, m", ylabel="z, m", aspect="equal")
    t, wavelet, reach = model.wavelet_times, result.map.point["wavelet"], 1.96 * errors["wavelet"]
    left.fill_between(t, wavelet - reach, wavelet + reach, color="r", alpha=0.3, label="95 % interval")
    left.plot(t, signature(t), "k", t, wavelet, "r--", t, 40 * ib.ricker(peak)(t), "b:")
    left.legend(["95 % interval", "true", "MAP point", "guess, times 40"])
    left.set(title="wavelet", xlabel="time, s")
    for row in range(1, traces.shape[1], 3 * width // 1000):
        both = width / 14 * np.array([traces[1, row], after[1, row]]) / np.abs(traces[1, row]).max()
        right.set_prop_cycle(color="kr")
        right.plot(times, x[2::5][row // 3] + both.T, linewidth=0.7)
    right.set(title="vertical geophones: data (black) and MAP point", xlabel="time, s", ylabel="x, m")
    figure.savefig(args.output / "seismic.png")
    print(result, *(f"  {name:28}{value}" for name, value in numbers.items()), sep="\n")
