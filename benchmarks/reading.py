"""The time to read a table and to locate its rows in a mesh, for 100,000 rows and for ten times as many.

The times are the processor's. Arguments choose among the `TABLES`; without any, all are read.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from clock import print_table
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib

CORNERS = np.array([[500_000.0, 5_400_000.0], [510_000.0, 5_410_000.0]])
TABLES = {
    "plain": "numbers only",
    "iso": "ISO dates with offsets",
    "european": "day first, decimal commas, 10 % limits",
}
SIZES = (100_000, 1_000_000)


def write(path: Path, kind: str, rows: int) -> pd.DatetimeIndex | None:
    """Write a table in which no place and no date comes twice, and return its dates."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.uniform(*CORNERS, (rows, 2)).round(2), columns=["x", "y"])
    table = table.assign(value=random.normal(size=rows), std=0.1)
    if kind == "plain":
        return table.to_csv(path, index=False)
    dates = pd.date_range("2021-03-01", periods=rows, freq="61s")
    texts = np.datetime_as_string(dates.to_numpy(), "s").tolist()
    if kind == "iso":
        table.assign(t=[f"{text}+01:00" for text in texts]).to_csv(path, index=False)
        return dates.tz_localize("+01:00")
    table["t"] = [f"{text[8:10]}.{text[5:7]}.{text[:4]} {text[11:]}" for text in texts]
    table["value"] = [
        "< -1,28" if value < -1.28 else f"{value:.4f}".replace(".", ",") for value in table["value"]
    ]
    table.to_csv(path, index=False, sep=";", decimal=",")
    return dates


space = fem.functionspace(mesh.create_rectangle(MPI.COMM_SELF, CORNERS, [256, 256]), ("Lagrange", 1))
results = {}
with tempfile.TemporaryDirectory() as folder:
    for kind in sys.argv[1:] or TABLES:
        seconds = []
        for rows in SIZES:
            dates, times = write(path := Path(folder, "table.csv"), kind, rows), []
            for _ in range(3):
                began = time.process_time()
                data = ib.read_observations(path)
                times.append(time.process_time() - began)
            assert len(data.values) == rows and (dates is None or (data.sensors.times == dates).all())
            began = time.process_time()
            if kind == "plain":
                ib.DirectModel(parameter=space, observe=data.sensors)
            seconds.append([min(times), time.process_time() - began])
        reading, locating = np.transpose(seconds)
        results[f"reading: {TABLES[kind]}"] = reading
        if kind == "plain":
            results["locating, once"] = locating
columns = {
    f"{rows:,} rows, s": {name: f"{each[i]:.2f}" for name, each in results.items()}
    for i, rows in enumerate(SIZES)
}
columns["times as long"] = {name: f"{large / small:.1f}" for name, (small, large) in results.items()}
print_table("best of 3", columns)
