"""The scattering model's accuracy and cost. Nothing else should run on the machine.

mie: its error against the exact series. jacobian: the cost of all sources and the whole Jacobian, on one rank.
million: an inversion with over a million complex unknowns; run it under mpirun.
"""

import argparse

import mie
import numpy as np
from clock import Clock, best_time, print_table
from mpi4py import MPI

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("studies", nargs="+", choices=["mie", "jacobian", "million"])
args, world = parser.parse_args(), MPI.COMM_WORLD


def ring(count: int, radius: float) -> ib.LineAntennas:
    return ib.LineAntennas.on_a_circle(radius, 2 * np.pi * np.arange(count) / count)


def jacobian_cost(size: float) -> dict[str, str]:
    """A dielectric with 36 sources and 72 receivers. The analysis of the matrix's pattern is done beforehand."""
    shape = ib.StarShape(1.0)
    prior = ib.JointPrior(shape.prior() | {"permittivity": ib.Gaussian(3, 1)})
    one, many = (
        ib.Scattering(shape, size / (2 * np.pi), ring(count, 40), ring(72, 42), material=3.0, speed=1)
        for count in (1, 36)
    )
    units, moves = prior.space.zeros(prior.space.size), iter(np.linspace(0.01, 0.05, 16))
    units.array[:] = np.eye(units.width)

    def run(model: ib.Scattering) -> None:
        with model.bind(prior).at(prior.center * (1 + next(moves))) as here:  # a new point is factored anew
            if model is many:
                here.jacobian(units)

    first, second = (best_time(lambda model=model: run(model)) for model in (one, many))  # type: ignore[misc]
    return {
        "complex unknowns": f"{many.unknowns[0]:,}",
        "one source, ms": f"{1e3 * first:.0f}",
        "36 sources and the Jacobian, ms": f"{1e3 * second:.0f}",
        "times as long": f"{second / first:.1f}",
    }


def million() -> None:
    """A lossy dielectric, some 16 wavelengths across. Smaller problems at lower frequencies give the start."""
    sizes, antennas = np.array([1, 2, 4, 8, 16, 30, 50]), (ring(8, 40), ring(32, 42))
    setting = {"material": 2 + 0.05j, "speed": 1}
    fine, shape = ib.StarShape(1.0, modes=32, reach=1.5), ib.StarShape(1.0, reach=1.5)
    truth = fine.fit(lambda t: np.column_stack([np.cos(t) + 0.1 * np.cos(2 * t), 1.1 * np.sin(t) + 0.2]))
    values = np.concatenate(
        [
            ib.Scattering(fine, k / (2 * np.pi), *antennas, degree=7, resolution=15.5, **setting)(truth)
            for k in sizes
        ]
    )
    std = 0.02 * np.sqrt(np.mean(np.abs(values) ** 2, axis=(1, 2), keepdims=True)) + np.zeros(values.shape)
    values += std * (np.random.default_rng(0).standard_normal((*values.shape, 2)) @ [1, 1j]) / np.sqrt(2)
    prior, clock, result = shape.prior(std=0.2, roughness=0.1, centre_std=0.3), Clock(), None
    for index, resolution in [*((index, 7) for index in range(len(sizes))), (len(sizes) - 1, 15)]:
        model = ib.Scattering(
            shape, sizes[: index + 1] / (2 * np.pi), *antennas, resolution=resolution, **setting
        )
        posterior = ib.Posterior(prior, model, ib.ComplexNoise(values[: index + 1], std=std[: index + 1]))
        with clock.stage("setup" if resolution == 7 else "map"):
            result = ib.find_map(posterior, start=result, rtol=1e-3 if resolution == 7 else 1e-6)
    with clock.stage("laplace"):
        approximation = ib.laplace(posterior, start=result)
    band = shape.band(approximation.sample(200, seed=0))
    errors = fine.radii(truth, band.angles, band.centre) - band.median
    memory = world.allreduce(clock.megabytes())
    rows = {
        "complex unknowns, at the highest frequency and at all": f"{model.unknowns[-1]:,}; {sum(model.unknowns):,}"
    }
    rows |= {f"{name}, s": f"{clock.seconds[stage]:.0f}" for name, stage in
             (("continuation on coarser meshes", "setup"), ("MAP", "map"), ("Laplace", "laplace"))}  # fmt: skip
    rows |= {"Newton steps": str(result.iterations), "peak memory of all ranks, MB": f"{memory:.0f}"}
    rows |= {name: str(count) for name, count in vars(model.counts).items()}
    rows |= {"misfit, in units of the noise": f"{result.summary()['rms_residual']:.2f}"}
    rows |= {"largest error of the radius": f"{np.abs(errors).max():.1e}"}
    if world.rank == 0:
        print_table("a million unknowns", {f"{world.size} ranks": rows})


if "mie" in args.studies:
    columns = {
        f"{material}, {polarization}": {
            f"ka = {size}{', mapped' * is_mapped}": f"{mie.error(size, material, polarization, is_mapped):.0e}"
            for is_mapped in (False, True)
            for size in (0.1, 1, 10)
        }
        | {
            f"order with degree {degree}": f"{mie.order(degree, material, polarization):.1f}"
            for degree in (2, 3)
        }
        for material in ("conductor", 3.0)
        for polarization in ("TM", "TE")
    }
    print_table("largest error", columns)
if "jacobian" in args.studies:
    print_table("Jacobian", {f"ka = {size}": jacobian_cost(size) for size in (1, 3, 10)})
if "million" in args.studies:
    million()
