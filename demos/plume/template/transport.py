"""A stand-in for your simulator: steady flow and a nitrate plume, by finite volumes. It knows nothing of the library.

It reads log_conductivity.txt, with a row for each x and a column for each y of a regular grid of nodes, and
samples.txt, with x, y and the day of each sample. It writes the concentrations to nitrate.txt.
"""

import argparse
import sys
import time
import zlib
from pathlib import Path

import numpy as np

LENGTH, WIDTH, HEAD_DROP = 1000.0, 600.0, 10.0  # m; water enters at x = 0 and leaves at x = LENGTH
POROSITY, DISPERSION, STEP = 0.25, 30.0, 2.0  # m^2/day, and days

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--crash", type=float, default=0.0, help="the share of inputs on which to crash")
parser.add_argument("--hang", type=float, default=0.0, help="the share on which to hang")
args = parser.parse_args()

luck = zlib.crc32(Path("log_conductivity.txt").read_bytes()) / 2**32
if luck < args.crash:
    sys.exit("the solver did not converge")
if luck < args.crash + args.hang:
    time.sleep(1e6)

m, samples = np.loadtxt("log_conductivity.txt"), np.loadtxt("samples.txt", ndmin=2)
(nx, ny), nodes = m.shape, np.arange(m.size).reshape(m.shape)
dx, dy = LENGTH / (nx - 1), WIDTH / (ny - 1)
widths, heights = (h * np.r_[0.5, np.ones(n - 2), 0.5] for h, n in [(dx, nx), (dy, ny)])
i, j = np.r_[nodes[:-1].ravel(), nodes[:, :-1].ravel()], np.r_[nodes[1:].ravel(), nodes[:, 1:].ravel()]
faces = np.r_[
    np.tile(heights / dx, nx - 1), np.repeat(widths / dy, ny - 1)
]  # area over distance, from i to j


def balance(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """Return the matrix of each node's net outflow, if the flux from i to j is forward u[i] - backward u[j]."""
    matrix = np.zeros((m.size, m.size))
    matrix[i, j], matrix[j, i] = -backward, -forward
    return matrix - np.diag(matrix.sum(axis=0))


conductances = faces * np.exp((m.flat[i] + m.flat[j]) / 2)
flow, heads, inner = balance(conductances, conductances), np.zeros(m.size), nodes[1:-1].ravel()
heads[nodes[0]] = HEAD_DROP
heads[inner] = np.linalg.solve(flow[np.ix_(inner, inner)], -(flow @ heads)[inner])
discharges, inflows = conductances * (heads[i] - heads[j]), flow @ heads

# Exponential fitting (Scharfetter and Gummel) and implicit Euler steps keep the concentrations positive.
mixing = POROSITY * DISPERSION * faces
peclet = np.maximum(np.abs(discharges) / mixing, 1e-12)
fitted = mixing * peclet * np.exp(-peclet) / -np.expm1(-peclet)
transport = balance(fitted + np.maximum(discharges, 0), fitted + np.maximum(-discharges, 0))
storage = POROSITY * np.outer(widths, heights).ravel() / STEP
inverse = np.linalg.inv(transport + np.diag(storage + np.maximum(-inflows, 0)))
leak = np.zeros(m.size)
leak[nodes[0]] = inflows[nodes[0]] * 50 * np.exp(-((np.linspace(0, WIDTH, ny) - 300) ** 2) / (2 * 80**2))

history = [np.zeros(m.size)]
while STEP * (len(history) - 1) < samples[:, 2].max():
    history.append(inverse @ (storage * history[-1] + leak))
logs = np.log(np.maximum(history, 1e-12)).reshape(-1, nx, ny)
hats = [
    np.maximum(1 - np.abs(samples[:, [k]] / h - np.arange(n)), 0)
    for k, h, n in [(2, STEP, len(logs)), (0, dx, nx), (1, dy, ny)]
]
np.savetxt(
    "nitrate.txt", np.exp(np.einsum("st,txy,sx,sy->s", hats[0], logs, *hats[1:], optimize=True)), "%.6e"
)
