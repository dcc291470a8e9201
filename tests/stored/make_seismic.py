"""Writes a seismic result, and a checkpoint that was cut short, with the numbers of the finished run beside them.

The archive was written by the last release whose sides were dashpots, with that release first on the PYTHONPATH:
python stored/make_seismic.py. Never run it again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import infdim_bayes as ib


def problem(traces=None, **options):
    """Return the posterior of a band, and the traces. The mesh has just the 4 nodes that the release asked for."""
    ground = mesh.create_rectangle(MPI.COMM_SELF, [[0, -400], [800, 0]], [8, 4], mesh.CellType.quadrilateral)
    medium, times = ib.Medium(vp=1800, vs=1000, density=2000), np.arange(0, 1.2, 0.03)
    shots = [ib.PointForce([x, -20], [0, -1], ib.ricker(3.5)) for x in (150, 650)]
    model = ib.ElasticWaves(ground, medium, shots, [[400, 0], [790, 0]], times, **options)
    traces = model({"vs": lambda x: 1000 - 0.2 * x[1]}) if traces is None else traces
    space = fem.functionspace(mesh.create_rectangle(MPI.COMM_SELF, [[0, -400], [800, 0]], [4, 2]), ("P", 1))
    band = model.band(6)
    return ib.Posterior(
        medium.prior(space, length=600), band, band.noise(traces, std=0.3 * traces.std())
    ), traces


def search(posterior, checkpoint=None):
    return ib.find_map(posterior, stop_after=6, checkpoint=checkpoint)


if __name__ == "__main__":
    from infdim_bayes.inference.checkpoint import Journal

    folder, (posterior, traces) = Path(tempfile.mkdtemp()), problem()
    result = ib.laplace(posterior, start=search(posterior), stop_after=0, budget=8)
    fields = {"vs": result.map.point["vs"].x.array, "std": result.std()["vs"].x.array}
    np.savez(folder / "numbers.npz", traces=traces, cost=result.map.cost, **fields)
    ib.save(folder / "saved", result)
    (folder / "result").mkdir()
    shutil.copy(folder / "saved" / "result.h5", folder / "result")
    shutil.rmtree(folder / "saved")
    write, written = Journal._write, []

    def counted(*arguments):
        written.append(write(*arguments))
        if len(written) == 3:
            raise InterruptedError

    Journal._write = counted
    try:
        search(posterior, ib.Checkpoint(folder / "checkpoint", every=0))
    except InterruptedError:
        shutil.make_archive(
            str(Path(__file__).with_name("seismic-1")), "xztar", folder, owner="root", group="root"
        )
    shutil.rmtree(folder)
