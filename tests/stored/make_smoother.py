"""Writes the ensemble smoother's result and a checkpoint that was cut short, with the finished run beside them.

From tests/: PYTHONPATH=..:../benchmarks:support:inference python stored/make_smoother.py
Run it once for each new format, and keep the archives of earlier ones.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from test_restart import Interruption, interrupt_after
from test_smoother import darcy, numbers_of

import infdim_bayes as ib

folder, comm = Path(tempfile.mkdtemp()), MPI.COMM_SELF
result = darcy(comm)
np.save(folder / "numbers.npy", numbers_of(result))
ib.save(folder / "saved", result)
(folder / "result").mkdir()
shutil.copy(folder / "saved" / "result.h5", folder / "result")
shutil.rmtree(folder / "saved")
with pytest.MonkeyPatch.context() as patch, pytest.raises(Interruption):
    interrupt_after(patch, 3)
    darcy(comm, ib.Checkpoint(folder / "checkpoint", every=0))
shutil.make_archive(str(Path(__file__).with_name("smoother-1")), "xztar", folder, owner="root", group="root")
shutil.rmtree(folder)
