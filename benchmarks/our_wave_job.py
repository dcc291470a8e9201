"""One shot and its gradient with `ElasticWaves`: our_wave_job.py CASE SECONDS SETTINGS, the last in JSON, for `Job`."""

from typing import Any

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from wave_cases import FIELDS, Case, report, ricker

import infdim_bayes as ib


def box(size: tuple[int, ...], cells: Any) -> mesh.Mesh:
    corners = [[0] * len(size), size]
    if len(size) == 2:
        return mesh.create_rectangle(MPI.COMM_SELF, corners, cells, mesh.CellType.quadrilateral)
    return mesh.create_box(MPI.COMM_SELF, corners, cells, mesh.CellType.hexahedron)


class Job:
    """A case on a mesh with so many `cells` along each axis. The `options` are those of `ElasticWaves`.

    Args:
        field_degree: That of the three fields, whose own cells are a unit long.
    """

    def __init__(self, case: Case, cells: list[int], field_degree: int = 2, **options: Any) -> None:
        self.case, dim = case, len(case.size)
        medium = ib.Medium(
            vp=lambda x: np.multiply(*case.medium(x)[:2]),
            vs=lambda x: case.medium(x)[0],
            density=lambda x: case.medium(x)[2],
        )
        self.model = model = ib.ElasticWaves(
            box(case.size, cells),
            medium,
            [ib.PointForce(case.source, np.eye(dim)[-1], ricker)],
            ib.Points(case.receivers, components=[dim - 1] * len(case.receivers)),
            case.times,
            quantity="velocity",
            absorbing="sides" if case.has_surface else "all",
            **options,
        )
        space = fem.functionspace(box(case.size, case.size), ("Lagrange", field_degree))
        self.prior = ib.JointPrior(medium.prior(space, length=5, density_std=0.05))
        silence = np.zeros((1, len(case.receivers), len(case.times)))
        self.posterior = ib.Posterior(self.prior, model, model.noise(silence, std=1))
        self.description = {"unknowns": model.unknowns, "steps": model.steps, "order": model.degree}

    def predict(self) -> np.ndarray:
        return self.model()

    def gradient(self) -> Any:
        """Predict, and return the gradient of half the traces' sum of squares, in the prior's metric."""
        with self.posterior.at(self.prior.space.zeros()) as here:
            return here.gradient

    def results(self) -> dict[str, Any]:
        """Return the traces that the gradient comes from, and the slopes in the fields' logarithms along the bump."""
        case, space = self.case, self.prior.space
        with self.posterior.at(space.zeros()) as here:
            traces, gradient = here.linearization.value, here.misfit_gradient.by_part()
        slopes = []
        for name, least in zip(FIELDS, (0, np.sqrt(4 / 3), 0), strict=True):

            def change(x: np.ndarray, name: str = name, least: float = least) -> np.ndarray:
                """The prior's coordinate is the logarithm of the field's excess over its least value."""
                return case.bump(x) / (1 - least / case.medium(x)[FIELDS.index(name)])

            slopes.append(gradient[name].pair(space.parts[name].unwrap(change, name)).item())
        return {"traces": traces.reshape(len(case.receivers), -1), "slopes": slopes}


if __name__ == "__main__":
    report(Job)
