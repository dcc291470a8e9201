"""Infer the shape of a hidden cylinder from the microwaves that it scatters.

Without --data, the cylinder is a kite-shaped conductor, and the data have 2 % of noise. With it, they are
measurements of the Institut Fresnel's first series (Belkebir and Saillard, Inverse Problems 17, 2001).
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__)
option = parser.add_argument
option("--data", type=Path, help="a Fresnel file, such as dielTM_dec8f.exp")
option("--output", type=Path, default="results", help="the folder for the results")
option(
    "--conductor", action=argparse.BooleanOptionalAction, help="default: if the name starts with rect or uT"
)
option("--polarization", "--polarisation", help="TM or TE (default: the file's name, or TM)")
option("--highest", type=float, default=np.inf, help="leave out higher frequencies, in GHz")
option("--modes", type=int, help="the shape's highest harmonic (default: 12, and 48 for the kite)")
option("--draws", type=int, default=200, help="of the posterior; 0 stops at the Laplace approximation")
option("--minutes", type=float, default=15, help="after which no more draws are made")
option("--shape", choices=["kite", "apple"], default="kite", help="the cylinder, without --data")
option("--one-sided", action="store_true", help="light the kite from the right only")
args, world = parser.parse_args(), MPI.COMM_WORLD
deadline = time.monotonic() + 60 * args.minutes
comm = ib.groups(world.size)  # each rank takes whole frequencies, and later whole draws
shape, others = ib.StarShape(0.018, modes=args.modes or (12 if args.data else 48), reach=0.06), {}


def level(fields: np.ndarray) -> np.ndarray:
    """The root mean square at each frequency."""
    return np.sqrt(np.nanmean(np.abs(fields) ** 2, axis=(1, 2), keepdims=True)) + np.zeros(fields.shape)


def kite(t: np.ndarray) -> np.ndarray:
    return 0.015 * np.column_stack([np.cos(t) + 0.65 * np.cos(2 * t) - 0.3, 1.5 * np.sin(t)])


def apple(t: np.ndarray) -> np.ndarray:
    radii = 0.018 * (1 + 0.9 * np.cos(t) + 0.1 * np.sin(2 * t)) / (1 + 0.75 * np.cos(t))
    return radii[:, None] * np.column_stack([np.cos(t), np.sin(t)])


if args.data:
    data = ib.read_fresnel(args.data, polarization=args.polarization)
    if data.series != 1:
        parser.error(
            "this file is of the second series, whose targets are not one cylinder; use microwave_imaging.py"
        )
    frequencies, sources, receivers, values = data.frequencies, data.sources, data.receivers, data.values
    is_metal = args.data.name.startswith(("rect", "uT")) if args.conductor is None else args.conductor
    physics = {"material": "conductor" if is_metal else 2.0, "polarization": data.polarization, "comm": comm}
    others["gain"] = ib.Gaussian(np.zeros((len(frequencies), 2)), 0.3**2)
    if not is_metal:
        others["permittivity"] = ib.Positive(ib.Gaussian(np.log(2), 0.5**2))
    std, weight = 0.1 * level(values), 0.002
else:
    fine = ib.StarShape(0.02, modes=128, reach=0.05)
    frequencies, turns = np.array([2e9, 5e9, 10e9]), np.arange(48) * np.pi / 24
    truth = fine.fit(kite if args.shape == "kite" else apple)
    sources = ib.LineAntennas.on_a_circle(0.75, np.linspace(-0.5, 0.5, 8) if args.one_sided else turns[::6])
    receivers = ib.LineAntennas.on_a_circle(0.75, turns + 0.06)
    physics = {"material": "conductor", "polarization": args.polarization or "TM", "comm": comm}
    values = ib.Scattering(fine, frequencies, sources, receivers, resolution=12, **physics)(truth)
    std, weight = 0.02 * level(values), 1.0
    values += std * (np.random.default_rng(0).standard_normal((*values.shape, 2)) @ [1, 1j]) / np.sqrt(2)

model = ib.Scattering(shape, frequencies, sources, receivers, resolution=8, **physics)
band, source, _ = np.indices(values.shape)
is_measured = np.isfinite(values) & (frequencies[band] <= 1e9 * args.highest)


def posterior(rows: np.ndarray = is_measured, roughness: float = 0.2) -> ib.Posterior:
    prior = shape.prior(roughness=roughness, centre_std=0.03) | others
    return ib.Posterior(prior, model.only(rows), ib.ComplexNoise(values[rows], std=std[rows]), weight=weight)


# The phase of a wave that is hardly deflected changes slowly with the obstacle's place, as that of a long wave does.
deflection = np.abs(np.angle(-receivers.places / sources.places[:, None]))
stages = [(band == 0) & (deflection < limit) for limit in (0.5, 1.0)]
result, steps = None, []
for rows in stages + [band <= highest for highest in np.unique(band[is_measured])]:
    result = ib.find_map(posterior(rows & is_measured), start=result, rtol=1e-3)
    steps.append(result.iterations)

if args.data:  # The residual gives the size of the errors. Those of one source are alike, so they are a fold.
    std, folds = level(values - model(result.point)), source[is_measured].repeat(2)
    result = ib.choose_weight(posterior(), folds=folds, noise="stated", start=result)
    weight = result.weight
fits = {each: ib.laplace(posterior(roughness=each), start=result) for each in (0.1, 0.2, 0.4, 0.8)}
roughness, result = max(fits.items(), key=lambda fit: fit[1].log_evidence)
numbers: dict[str, Any] = {"steps_of_each_stage": steps, "roughness": roughness, "permittivity": None}
draws, of_laplace = result.sample(400, seed=0), ib.objective(result, result.posterior, seed=0, draws=32)
if args.draws:
    result = ib.transport(result.posterior, min(args.draws, 100), seed=0, start=result, searches=0)
    while (left := args.draws - result.settings["draws"]) and world.bcast(time.monotonic() < deadline):
        result = result.extend(min(left, 100))
    draws, numbers["laplace_gap"] = result.draws, of_laplace.objective + result.log_normalizer
    numbers["laplace_gap_error"] = np.hypot(of_laplace.objective_error, result.log_normalizer_error)
else:  # J against Laplace's own value of its minimum
    numbers["rough_laplace_gap"] = of_laplace.objective + result.log_normalizer

numbers |= shape.summary(draws)
misses = (values - model(fits[roughness].map.point))[is_measured]
numbers["relative_residual"] = np.linalg.norm(misses) / np.linalg.norm(values[is_measured])
if "permittivity" in others:
    numbers |= {"permittivity": result.mean["permittivity"], "permittivity_std": result.std()["permittivity"]}
if not args.data:
    credible = shape.band(draws)
    radii, widths = fine.radii(truth, credible.angles, credible.centre), credible.upper - credible.lower
    numbers["coverage"] = np.mean((credible.lower <= radii) & (radii <= credible.upper))
    for side, sign in (("right", 1), ("left", -1)):
        numbers[f"band_width_{side}"] = widths[sign * np.cos(credible.angles) > 0.5].mean()

ib.save(args.output, result, title="Shape of the scatterer", numbers=numbers)
known = None if args.data else fine.boundary(truth)
ib.plot_scattering(result.posterior.model, draws, args.output / "shape.png", truth=known)
if world.rank == 0:
    print(result, *(f"  {name:22}{value}" for name, value in numbers.items()), sep="\n")
