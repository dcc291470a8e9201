"""Traces of a few arrivals whose times are linear in the parameter: a cheap model that offers its Jacobian's rows."""

import copy

import numpy as np
from dolfinx import fem, mesh

import infdim_bayes as ib
from infdim_bayes import extend
from infdim_bayes.linalg.solvers.tolerance import is_precision_full

TIMES, ARRIVALS = np.linspace(0, 1, 12), 3
FREQUENCIES = 2 * np.pi * np.arange(1, ARRIVALS + 1)


def rays(space, traces):
    """The change of each arrival's phase with each owned unknown. Fields get oscillating kernels, as waves give."""
    random = np.random.default_rng(0)
    if not space.is_field:
        return random.normal(size=(traces, ARRIVALS, space.size)) * 0.7 ** np.arange(space.size)
    x = space.functions.tabulate_dof_coordinates()[: space.local_size, :2]
    waves = random.normal(size=(traces, ARRIVALS, 2)) * 5
    return np.cos(waves @ x.T + random.uniform(0, 7, (traces, ARRIVALS, 1))) * x[:, 1] ** 2 * 8 / space.size


class Arrivals(extend.ModelWithSpace):
    """Each trace is the sum of sin(omega t + phase) over its arrivals.

    Args:
        form: "mixed" gives the rows as products, "plain" as they are, and None offers none.
        rounds: Whether data, gradients and rows are in single precision, outside `full_precision`.
        product: The time of a product that the offer states.
    """

    def __init__(self, space, traces=60, *, form="mixed", rounds=False, product=1.0):
        super().__init__(space, traces * len(TIMES))
        self.rays, self.form, self.is_rounded, self.product = rays(space, traces), form, rounds, product
        self.costs, self.mine = extend.Costs(8, has_cheap_hessian=False, prefers_lbfgs=True), None
        self.strides, self.precisions = [], []

    def portion(self, groups):
        mine = copy.copy(self)
        mine.mine = groups.portion(len(self.rays))
        return mine

    def at(self, parameter, near=None):
        return Point(self, parameter)


class Point(extend.Linearization, extend.JacobianRows):
    def __init__(self, model, parameter):
        self.model, self.space, self.data = model, model.space, range(model.size)
        self.dtype = np.float32 if model.is_rounded and not is_precision_full() else float
        model.precisions.append(self.dtype)
        model.counts.solves += 1
        is_mine = np.zeros((len(model.rays), 1, 1))
        is_mine[model.mine or slice(None)] = 1
        angles = self.phases(parameter).swapaxes(1, 2) + TIMES[:, None] * FREQUENCIES
        self.value = (is_mine * np.sin(angles.astype(self.dtype))).sum(axis=2).ravel()
        self.mixing = is_mine * np.cos(angles.astype(self.dtype))
        self.starts = len(TIMES) * np.arange(len(model.rays))
        self.costs = extend.RowCosts(0.0, 1.0, model.product, ARRIVALS * len(model.rays))

    def phases(self, block):
        return self.space.comm.allreduce(self.model.rays @ block.array)

    def jacobian(self, directions):
        self.model.counts.solves += directions.width
        return (self.mixing @ self.phases(directions)).reshape(self.model.size, -1)

    def transpose(self, weights):
        self.model.counts.solves += weights.shape[1]
        terms = self.mixing.swapaxes(1, 2) @ weights.reshape(len(self.mixing), len(TIMES), -1)
        gradients = np.tensordot(
            self.model.rays.astype(self.dtype), terms.astype(self.dtype), ([0, 1], [0, 1])
        )
        return extend.Block(self.space, gradients, dual=True)

    def jacobian_rows(self):
        return [self] if self.model.form else []

    def blocks(self, groups, stride, memory):
        model = self.model
        model.strides.append(stride)
        traces = np.arange(len(model.rays))[model.mine or groups.portion(len(model.rays))]
        traces = traces[traces % stride == 0]
        for some in np.array_split(traces, 3 + groups.index):
            rows = self.starts[some, None] + np.arange(len(TIMES))
            entries, mixing = model.rays[some].astype(self.dtype), self.mixing[some]
            # A padded sample, whose entries must not count.
            rows, mixing = (
                np.pad(rows, [(0, 0), (0, 1)], constant_values=-1),
                np.hstack([mixing, mixing[:, :1]]),
            )
            if model.form == "plain":
                yield extend.RowBlock(rows, (mixing @ entries).astype(self.dtype))
            else:
                yield extend.RowBlock(rows, entries, mixing)


def square(comm, n=6):
    return fem.functionspace(mesh.create_unit_square(comm, n, n), ("Lagrange", 1))


def problem(comm, n=6, std=0.02, weight=1.0, **options):
    space = square(comm, n)
    model = Arrivals(extend.FieldSpace(space), **options)
    prior = ib.EllipticPrior(space, gamma=0.1, delta=3.0)
    exact = Arrivals(model.space, len(model.rays))(prior.sample(1, seed=3)[0])
    data = exact + std * np.random.default_rng(1).normal(size=model.size)
    return ib.Posterior(prior, model, ib.GaussianNoise(data, std=std), weight=weight)
