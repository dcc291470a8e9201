"""Writes a MAP point of named materials, and a checkpoint from the first stage of its search.

From tests/: PYTHONPATH=..:../benchmarks:support:inference mpirun -n 2 python stored/make_level_sets.py
Run it once for each new format, and keep the archives of earlier ones.
"""

import shutil
import tempfile
from pathlib import Path

from mpi4py import MPI
from test_level_sets import image

import infdim_bayes as ib
from infdim_bayes.inference.restart.checkpoint import FORMAT

comm = MPI.COMM_WORLD
folder = Path(comm.bcast(tempfile.mkdtemp() if comm.rank == 0 else None))
ib.find_map(image(comm, 4), stop_after=2, checkpoint=folder / "checkpoint")
ib.save(folder / "saved", ib.find_map(image(comm, 4)))
if comm.rank == 0:
    (folder / "result").mkdir()
    shutil.copy(folder / "saved" / "result.h5", folder / "result")
    shutil.rmtree(folder / "saved")
    archive = Path(__file__).with_name(f"level-sets-{FORMAT}")
    shutil.make_archive(str(archive), "xztar", folder, owner="root", group="root")
    shutil.rmtree(folder)
