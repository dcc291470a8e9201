"""Score demos/impedance_tomography.py at the seven levels of KTC2023, on its training targets and on simulated ones.

    python benchmarks/impedance_tomography.py FOLDER [--simulated 20] [--levels 1 7] [--picture all.png]

The folder has ref.mat, Mesh_sparse.mat, data1.mat to data4.mat, and true1.mat to true4.mat. The demo's settings were
chosen on the training targets and on other simulated ones than these.
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from matplotlib.figure import Figure
from mpi4py import MPI
from tank_targets import SimulatedTank, at_level, random_target, score

import infdim_bayes as ib

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--measured", type=int, nargs="*", default=[1, 2, 3, 4], help="the training targets")
parser.add_argument("--simulated", type=int, default=20, help="the number of simulated targets")
parser.add_argument("--levels", type=int, nargs="+", default=range(1, 8))
parser.add_argument("--picture", type=Path, help="a file for the truths and all classes")
args, is_root = parser.parse_args(), MPI.COMM_WORLD.rank == 0
demo = runpy.run_path(str(Path(__file__).parents[1] / "demos" / "impedance_tomography.py"))

tank, water = ib.read_ktc_mesh(args.folder / "Mesh_sparse.mat"), ib.read_ktc(args.folder / "ref.mat")
targets = {}
for number in args.measured:
    truth = scipy.io.loadmat(args.folder / f"true{number}.mat")["truth"]
    targets["measured", number] = truth, ib.read_ktc(args.folder / f"data{number}.mat"), water
for number in range(1, args.simulated + 1):
    truth = random_target(np.random.default_rng([0, number]))
    simulated = SimulatedTank(water.currents, water.patterns, seed=number)
    targets["simulated", number] = truth, simulated.measure(truth), simulated.reference

rows, figure = [], Figure(figsize=(1.2 * len(targets), 1.2 * (1 + len(args.levels))), layout="constrained")
panels = figure.subplots(
    1 + len(args.levels), len(targets), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
)
for ((kind, number), (truth, data, reference)), column in zip(targets.items(), panels.T, strict=True):
    column[0].imshow(truth, vmin=0, vmax=2)
    for level, panel in zip(args.levels, column[1:], strict=True):
        start, reduced = time.process_time(), data._replace(voltages=at_level(level, *data))
        best = ib.find_map(demo["posterior"](tank, reduced, reference), rtol=demo["RTOL"], progress=False)
        classes = demo["classes_of"](best)  # a search that does not converge has raised an error
        rows.append(
            (kind, number, level, score(truth, classes), best.iterations, time.process_time() - start)
        )
        panel.imshow(classes, vmin=0, vmax=2)
    if is_root:
        print(kind, number, *(f"{row[3]:.3f}" for row in rows[-len(args.levels) :]), flush=True)

if is_root:
    runs = pd.DataFrame(rows, columns=["kind", "target", "level", "score", "steps", "seconds"])
    for kind, own in runs.groupby("kind"):
        table = own.pivot_table("score", "target", "level", margins=True, margins_name="mean")
        print(f"\n{kind}", table.round(3).to_string(), sep="\n")
    print("\nAll searches converged.", runs[["steps", "seconds"]].agg(["median", "max"]).round(1), sep="\n")
    if args.picture:
        figure.savefig(args.picture)
