"""Progress on rank 0: a bar on a terminal or in a notebook, plain lines in a log."""

import math
import os
import sys
import time
from typing import Any, Self

from mpi4py import MPI
from tqdm import tqdm

from infdim_bayes.errors import InputError

VARIABLE = "INFDIM_BAYES_PROGRESS"


class Progress:
    """The report of one stage of work, as a context manager."""

    def __init__(self, comm: MPI.Comm, title: str, show: bool = True) -> None:
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        style = os.environ.get(VARIABLE) or ("bar" if in_notebook or sys.stderr.isatty() else "lines")
        if style not in ("bar", "lines", "off"):
            raise InputError(f"{VARIABLE} must be bar, lines or off, not {style!r}")
        self._title = title
        self._style = style if show and comm.rank == 0 else "off"
        self._began = self._printed = time.monotonic()
        self._bar = None
        if self._style == "bar":
            self._bar = tqdm(
                total=1.0,
                desc=title,
                bar_format="{desc:8} |{bar:20}| {elapsed}{postfix}",
                file=sys.stdout if in_notebook else sys.stderr,  # a notebook shows standard error in red
                miniters=0,
                mininterval=0.2 if in_notebook else 0.0,  # and drops messages that come too fast
            )

    @property
    def is_bar(self) -> bool:
        """Whether this is a bar, which takes frequent updates that would flood a log."""
        return self._bar is not None

    def update(self, fraction: float, text: str) -> None:
        """Report that about `fraction` of the stage is done."""
        if self._bar is not None:
            self._bar.n = min(max(fraction, self._bar.n), 1.0)
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(0)
        elif self._style == "lines":
            print(
                f"{self._title} [{time.monotonic() - self._began:.1f} s] {text}", file=sys.stderr, flush=True
            )

    def count(self, done: int, total: int, text: str) -> None:
        """Report one of many steps. A log gets the last, and one line every ten seconds."""
        if self.is_bar or done == total or time.monotonic() > self._printed + 10:
            self._printed = time.monotonic()
            self.update(done / total, f"{done} of {total}, {text}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()


def decades(first: float, now: float, target: float) -> float:
    """Return how much of the way from `first` down to `target` is done, on a logarithmic scale."""
    if now <= target:
        return 1.0
    return math.log(first / now) / math.log(first / target) if 0 < target < now < first else 0.0
