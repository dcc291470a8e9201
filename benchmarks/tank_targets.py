"""The score and the levels of KTC2023, and simulated targets for its tank."""

import numpy as np
import scipy.ndimage
from dolfinx import fem
from matplotlib.path import Path as Outline
from mpi4py import MPI

import infdim_bayes as ib

RADIUS, PIXELS = 0.115, 256
AXIS = RADIUS * ((np.arange(PIXELS) + 0.5) * 2 / PIXELS - 1)
GRID = np.stack(np.meshgrid(AXIS, -AXIS), axis=-1)
TURN = np.exp(2j * np.pi * np.arange(60) / 60)
SHAPES = {
    "ellipse": TURN,
    "rectangle": [-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j],
    "triangle": TURN[::20],
    "star": TURN[::6] * np.tile([1, 0.5], 5),
    "cross": np.outer(TURN[::15], [1 - 0.35j, 1 + 0.35j, 0.35 + 0.35j]).ravel(),
    "L": [-1 - 1j, 1 - 1j, 1 - 0.1j, -0.1 - 0.1j, -0.1 + 1j, -1 + 1j],
    "T": [-0.35 - 1j, 0.35 - 1j, 0.35 + 0.3j, 1 + 0.3j, 1 + 1j, -1 + 1j, -1 + 0.3j, -0.35 + 0.3j],
    "U": [-1 - 1j, 1 - 1j, 1 + 1j, 0.4 + 1j, 0.4 - 0.2j, -0.4 - 0.2j, -0.4 + 1j, -1 + 1j],
    "crescent": np.concatenate([TURN[10:51], 0.5 + 0.866 * TURN[44:15:-1]]),
}


def score(truth: np.ndarray, classes: np.ndarray) -> float:
    """Return the challenge's score: the mean structural similarity of the resistive and of the conductive mask."""
    distances = np.abs(np.arange(PIXELS) - np.arange(PIXELS)[:, None])
    window = np.exp(-((distances / 80) ** 2) / 2) * (distances <= 160)
    window /= window.sum(axis=1, keepdims=True)
    similarities = []
    for material in (1, 2):
        masks = truth == material, classes == material
        a, b, both = window @ np.array([*masks, masks[0] & masks[1]], float) @ window.T
        means = (2 * a * b + 1e-4) / (a**2 + b**2 + 1e-4)
        similarities.append(means * (2 * (both - a * b) + 9e-4) / (a - a**2 + b - b**2 + 9e-4))
    return float(np.mean(similarities))


def at_level(level: int, currents: np.ndarray, patterns: np.ndarray, voltages: np.ndarray) -> np.ndarray:
    """Return the voltages with NaN wherever one of the first 2 (level - 1) electrodes is used."""
    lost = slice(2 * (level - 1))
    return np.where(currents[lost].any(axis=0)[:, None] | patterns[lost].any(axis=0), np.nan, voltages)


def random_target(rng: np.random.Generator) -> np.ndarray:
    """Return the classes of one to four objects, which are 8 mm or more from each other and from the wall."""
    truth, is_free = np.zeros((PIXELS, PIXELS), np.uint8), np.linalg.norm(GRID, axis=-1) < RADIUS - 0.008
    count = rng.choice([1, 2, 3, 4], p=[0.2, 0.4, 0.3, 0.1])
    for material in rng.integers(1, 3, count):
        corners, size = np.array(SHAPES[rng.choice(list(SHAPES))]), rng.uniform(0.016, 0.036)
        corners = corners.real + 1j * rng.uniform(0.6, 1) * corners.imag
        corners /= np.sqrt(
            abs(np.vdot(corners, np.roll(corners, 1)).imag) / 2 / np.pi
        )  # to the unit disc's area
        while True:
            centre, size = RADIUS * complex(*rng.uniform(-0.8, 0.8, 2)), 0.995 * size
            placed = centre + size * np.exp(2j * np.pi * rng.random()) * corners
            outline = Outline(placed.view(float).reshape(-1, 2))
            if np.abs(placed).max() < RADIUS - 0.008:
                inside = outline.contains_points(GRID.reshape(-1, 2)).reshape(truth.shape)
                if is_free[inside].all():
                    break
        truth[inside] = material
        is_free &= scipy.ndimage.distance_transform_edt(~inside) * 2 * RADIUS / PIXELS > 0.008
    return truth


class SimulatedTank:
    """A tank on a finer mesh, whose electrodes, instrument and drift err as those of KTC2023 do."""

    def __init__(self, currents: np.ndarray, patterns: np.ndarray, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        normal = self.rng.standard_normal
        domain = ib.circular_tank(MPI.COMM_SELF, edges=8)
        x = domain.mesh.geometry.x
        nodes = x[:, 0] + 1j * x[:, 1]
        shifts = np.interp(np.angle(nodes), np.arange(64) * np.pi / 32, 2e-4 * normal(64), period=2 * np.pi)
        nodes *= np.exp(1j * shifts / RADIUS * (np.abs(nodes) / RADIUS) ** 4)
        x[:, 0], x[:, 1] = nodes.real, nodes.imag
        cells = fem.functionspace(domain.mesh, ("DG", 0))
        self.places = cells.tabulate_dof_coordinates()[:, :2]
        contact = 1e-4 * np.exp(0.5 * normal(32))
        self.model = ib.ElectrodeModel(domain, cells, np.eye(32) - 1 / 32, conductivity=0.75, contact=contact)
        self.nominal = ib.ElectrodeData(currents, patterns, np.empty(0))
        self.currents = currents.T * (1 + 0.02 * normal(currents.T.shape)) + 0.02 * (currents.T != 0)
        self.gains, self.series = 1 + 0.01 * normal(32), 0.02 * np.abs(normal(32))
        self.common, self.channels = 2 + 0.4 * normal((len(currents.T), 1)), np.ones(32)
        self.channels[self.rng.integers(32)] = 15
        self.reference = self.measure(np.zeros((PIXELS, PIXELS), int), drift=0.0)

    def measure(self, truth: np.ndarray, drift: float = 1.0) -> ib.ElectrodeData:
        """Return the measurements of these classes. Metal conducts 15 to 300 times as well as water."""
        normal, shape = self.rng.standard_normal, self.currents.shape
        columns, rows = ((self.places * [1, -1] + RADIUS) / (2 * RADIUS) * PIXELS).astype(int).T
        objects = np.array([0, np.log(1e-3), self.rng.uniform(np.log(15), np.log(300))])[truth[rows, columns]]
        water = drift * (0.04 * normal() + self.places @ normal(2) * 0.025)
        resistances = self.model(objects + water) + np.diag(self.series + drift * 3e-3 * normal(32))
        sizes = np.exp(0.6 * normal((shape[0], 1)))
        currents = self.currents * (1 + 1.2e-3 * normal(shape)) + 1e-4 * sizes * normal(shape)
        potentials = (currents - currents.mean(axis=1, keepdims=True)) @ resistances + self.common
        potentials += drift * 0.1 * normal((shape[0], 1)) + 5e-5 * sizes * self.channels * normal(shape)
        gains = self.gains + drift * 5e-4 * normal(32)
        return self.nominal._replace(voltages=potentials * gains @ self.nominal.patterns)
