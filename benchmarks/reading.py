"""The time to read a table and to locate its rows in a mesh, for 100,000 rows and for ten times as many."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

corners = np.array([[500_000.0, 5_400_000.0], [510_000.0, 5_410_000.0]])
space = fem.functionspace(mesh.create_rectangle(MPI.COMM_SELF, corners, [256, 256]), ("Lagrange", 1))
random, columns, totals = np.random.default_rng(0), {}, []
with tempfile.TemporaryDirectory() as folder:
    for rows in (100_000, 1_000_000):
        table = pd.DataFrame(random.uniform(*corners, (rows, 2)).round(2), columns=["x", "y"])
        table.assign(value=random.normal(size=rows), std=0.1).to_csv(
            path := Path(folder, "table.csv"), index=False
        )
        times = []
        for _ in range(3):
            began = time.perf_counter()
            data = ib.read_observations(path)
            read = time.perf_counter()
            ib.DirectModel(parameter=space, observe=data.sensors)
            times.append([read - began, time.perf_counter() - read])
        reading, locating = np.min(times, axis=0)
        totals.append(reading + locating)
        columns[f"{rows:,} rows"] = {
            "reading, s": f"{reading:.2f}",
            "locating, s": f"{locating:.2f}",
            "times as long": f"{totals[-1] / totals[0]:.1f}",
        }
print_table("best of 3", columns)
