"""Invent the plume demo's data: a coarse map of the conductivity, and samples from a field that the map only hints at.

The simulator makes the samples on a grid three times finer than the demo's.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pyproj import CRS

HERE, CORNER, LIMIT = Path(__file__).parent, np.array([500_000, 5_370_000]), 0.5
random = np.random.default_rng(0)


def mapped(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the log conductivity that the geologists expect, with a buried channel across the site."""
    return np.log(15) + 0.6 * np.exp(-(((y - 200 - 0.2 * x) / 150) ** 2))


def true(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the log conductivity that there is, with a lens of clay and one of gravel too."""
    lenses = [(-1.2, 350, 220), (0.9, 550, 430)]
    return mapped(x, y) + sum(size * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 140**2) for size, a, b in lenses)


if __name__ == "__main__":
    header = f"ncols 12\nnrows 8\nxllcorner {CORNER[0] - 100}\nyllcorner {CORNER[1] - 100}\ncellsize 100"
    pixels = np.exp(mapped(*np.meshgrid(np.arange(-50, 1100, 100), np.arange(650, -100, -100))))
    np.savetxt(HERE / "conductivity.asc", pixels, "%.1f", header=header, comments="")
    (HERE / "conductivity.prj").write_text(CRS("EPSG:32632").to_wkt("WKT1_ESRI") + "\n")

    wells = [(x + 25 * (y == 300), y) for x in (150, 325, 500, 675) for y in (170, 300, 430)]
    dates = pd.date_range("2021-06-01", periods=8, freq="3MS")
    table = pd.DataFrame([(f"W{n}", *well, date) for n, well in enumerate(wells, 1) for date in dates])
    with tempfile.TemporaryDirectory() as folder:
        nodes = np.meshgrid(np.linspace(0, 1000, 61), np.linspace(0, 600, 37), indexing="ij")
        np.savetxt(f"{folder}/log_conductivity.txt", true(*nodes))
        np.savetxt(
            f"{folder}/samples.txt",
            np.c_[table[1], table[2], (table[3] - pd.Timestamp("2021-03-01")).dt.days],
        )
        subprocess.run([sys.executable, HERE.resolve() / "template" / "transport.py"], cwd=folder, check=True)
        values = np.loadtxt(f"{folder}/nitrate.txt") * np.exp(0.15 * random.standard_normal(len(table)))
    columns = {
        "well": table[0],
        "x (m)": table[1] + CORNER[0],
        "y (m)": table[2] + CORNER[1],
        "date": table[3].dt.date,
        "nitrate (mg/L)": [f"{value:.3g}" if value >= LIMIT else f"<{LIMIT}" for value in values],
    }
    pd.DataFrame(columns).to_csv(HERE / "samples.csv", index=False)
