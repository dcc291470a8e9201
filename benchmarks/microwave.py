"""The microwave model against series of Bessel functions, and the demo on measured and simulated targets.

    python benchmarks/microwave.py --data FOLDER [--ranks 2] [CASE ...]

Every case runs demos/microwave_imaging.py with its defaults. Simulated files come from cylinders.py, with errors
that are not white. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import cylinders
import numpy as np
import ufl
from cylinders import Cylinder
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.sparse.linalg import spsolve

import infdim_bayes as ib

DEMO = Path(__file__).resolve().parents[1] / "demos" / "microwave_imaging.py"
FOAM, FIRST, SECOND = Cylinder(0j, 0.04, 1.45), {"series": 1, "sources": 36}, {"series": 2, "sources": 8}
MEASURED = {
    "FoamDielExtTM": [FOAM, Cylinder(-0.0555 + 0j, 0.0155, 3)],
    "dielTM_dec8f": [Cylinder(0.03j, 0.015, 3)],
}
"""The published targets."""
SIMULATED: dict[str, tuple[list[Cylinder], Any, dict[str, Any]]] = {
    "separate": (
        [Cylinder(-0.005 + 0.045j, 0.015, 3), Cylinder(0.012 - 0.05j, 0.015, 3)],
        range(1, 9),
        FIRST,
    ),
    "nested": ([FOAM, Cylinder(-0.005 + 0j, 0.0155, 3)], range(2, 11), SECOND),
    "three": (
        [FOAM, Cylinder(-0.005 + 0j, 0.0155, 3), Cylinder(-0.056 + 0j, 0.0155, 3)],
        range(2, 11),
        SECOND | {"sources": 18},
    ),
    "short_waves": (
        [Cylinder(0.03 + 0.05j, 0.015, 3), Cylinder(-0.02 - 0.04j, 0.015, 3)],
        [4, 8, 12, 16],
        FIRST,
    ),
    "unlike": ([Cylinder(0.04 + 0.01j, 0.01, 4), Cylinder(-0.02 - 0.02j, 0.022, 2)], range(2, 11), SECOND),
}
"""Each target, with its frequencies in GHz and its antennas."""


def areas_of(target: list[Cylinder]) -> dict[float, float]:
    """The area of each material, by its permittivity, rising."""
    areas = dict.fromkeys(sorted(each.permittivity.real for each in target), 0.0)
    for each, holder in zip(target, cylinders.holders_of(target), strict=True):
        areas[each.permittivity.real] += np.pi * each.radius**2
        if holder >= 0:
            areas[target[holder].permittivity.real] -= np.pi * each.radius**2
    return areas


def model_errors(target: list[Cylinder], gigahertz: Any, cell: float = 0.002) -> np.ndarray:
    """The relative error at each frequency, for the L2 projection of the target on the demo's linear elements."""
    extents = [each.centre + (each.radius + 0.008) * side for each in target for side in (1 + 1j, -1 - 1j)]
    points = np.array(extents).view(float).reshape(-1, 2)
    counts = np.ceil(np.ptp(points, axis=0) / cell).astype(int).tolist()
    domain = mesh.create_rectangle(MPI.COMM_SELF, [points.min(axis=0), points.max(axis=0)], counts)
    space, x = fem.functionspace(domain, ("Lagrange", 1)), ufl.SpatialCoordinate(domain)
    u, v, exact = ufl.TrialFunction(space), ufl.TestFunction(space), 1
    for each in target:
        cx, cy, radius, value = fem.Constant(
            domain, [each.centre.real, each.centre.imag, *map(float, each[1:])]
        )
        exact = ufl.conditional((x[0] - cx) ** 2 + (x[1] - cy) ** 2 < radius**2, value, exact)
    mass, load = (
        fem.assemble_matrix(fem.form(u * v * ufl.dx)),
        fem.assemble_vector(fem.form(exact * v * ufl.dx(degree=20))),
    )
    antennas = [ib.LineAntennas.on_a_circle(1.67, np.linspace(0.1, 6.2, count)) for count in (8, 120)]
    model = ib.MediumScattering(space, 1e9 * np.array(gigahertz), *antennas)
    found = model(spsolve(mass.to_scipy().tocsc(), load.array))
    places = [each.places for each in antennas]
    series = np.array([cylinders.scattered(k, target, *places) for k in model.wavenumbers])
    return np.linalg.norm(found - series, axis=(1, 2)) / np.linalg.norm(series, axis=(1, 2))


def run_case(name: str, data: Path, output: Path, ranks: int) -> bool:
    """Print what the demo finds, and return whether it has each permittivity to 10 % and each area to 25 %."""
    output.mkdir(parents=True, exist_ok=True)
    if name in MEASURED:
        target, path = MEASURED[name], data / f"{name}.txt"
    else:
        target, gigahertz, antennas = SIMULATED[name]
        path = cylinders.write_fresnel(output / f"{name}TM.exp", target, gigahertz, noise=0.08, **antennas)
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    started, used = time.monotonic(), sum(os.times()[2:4])
    subprocess.run([*launcher, sys.executable, DEMO, "--data", path, "--output", output / name], check=True)
    print(
        f"{name}: {time.monotonic() - started:.0f} s, and {sum(os.times()[2:4]) - used:.0f} s of processor time"
    )
    found, truth = json.loads((output / name / "summary.json").read_text())["materials"], areas_of(target)
    is_right = len(found) == len(truth)
    for material, (permittivity, area) in zip(found, truth.items(), strict=False):
        for key, true, unit, slack in (("permittivity", permittivity, 1, 0.1), ("area", area, 1e6, 0.25)):
            value, (low, high) = unit * material[key], unit * np.array(material[f"{key}_interval"])
            print(f"  {key:13}{value:8.4g} ({low:.4g} to {high:.4g}), against {unit * true:.4g}")
            is_right &= abs(material[key] / true - 1) <= slack
    print(f"  {len(found)} materials of {len(truth)}: {'right' if is_right else 'MISSED'}", flush=True)
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["series", *MEASURED, *SIMULATED])
    parser.add_argument("--data", type=Path, default=".", help="the folder of the Fresnel files")
    parser.add_argument("--output", type=Path, default="results")
    parser.add_argument("--ranks", type=int, default=2)
    args, outcomes = parser.parse_args(), []
    for case in args.cases:
        if case != "series":
            outcomes.append(run_case(case, args.data, args.output, args.ranks))
            continue
        for shown, top in ((MEASURED["dielTM_dec8f"], 12), (SIMULATED["nested"][0], 10)):
            errors = model_errors(shown, np.arange(2, top + 1, 2))
            print(f"Errors in % from 2 to {top} GHz, for {len(shown)} cylinders:", np.round(100 * errors, 2))
            outcomes.append(errors.max() < 0.01)
    sys.exit(not all(outcomes))
