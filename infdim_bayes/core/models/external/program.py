"""A separate program, which reads and writes files, as a model."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from infdim_bayes.core.distributions.base import ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.models.base import Forward, TimedOut, attempt
from infdim_bayes.core.models.black_box.lockstep import Outcome
from infdim_bayes.core.models.black_box.workers import concurrently
from infdim_bayes.core.models.callable import Values
from infdim_bayes.core.models.external.command import Command, PathLike, name_in_folder
from infdim_bayes.core.models.external.delegated import DelegatedModel
from infdim_bayes.core.models.external.number_files import ending, flattened, read_numbers, write_numbers
from infdim_bayes.core.models.external.runs import STOPS, Lifeline, Run, RunFolder, log_of
from infdim_bayes.core.models.matrices import result_of
from infdim_bayes.core.sensors import Sensors
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.runtime.checks import whole_number
from infdim_bayes.runtime.collectives import collective_errors

_ONE_THREAD = threading.Lock()
"""Only one `write` or `read` runs at a time, since libraries such as netCDF are not safe in threads."""


class _Stopped(Exception):
    """A run was ended from outside."""


class ExternalModel(DelegatedModel):
    """The model that runs a program, in a folder of its own for each parameter.

    Each run starts from a copy of the template, to which `write` adds the parameter. A crash, a time-out, and output
    that is missing, of the wrong length, cut off, unreadable or not finite count as a failed solve. Runs are kept, and
    one whose program and input files are the same is not made again, even after a restart.

    Args:
        command: The program and its arguments, as a list. No shell is used. Strings are passed as they are, so a
            relative name is one in the run's folder. A `Path` is made absolute.
        write: A function `write(m, folder)` that makes the input files; m is as for a `CallableModel`. Or the name of
            a file, which gets the numbers of m, one on each line.
        output: The name of the file that the program writes, or a list of several. Old ones are removed before a run.
        timeout: The seconds after which a run is stopped, or None for no limit.
        read: A function that gives the data, from the path of each output file. By default they are all the numbers
            in those files, which must hold nothing else.
        template: The folder of the files that every run needs.
        folder: Where the runs are made and kept.
        workers: How many runs are made at once, by each group of ranks.
        size: The number of data. By default it is that on which two trial runs agree.
        sensors: The place, time and name of each datum, for reports and plots, as `read_observations` gives them.
        stdin: The name of a file in the run's folder, which is the program's standard input.
        stdout: The name of a file there, which gets its standard output. By default that goes to the log.
        env: Environment variables, in addition to those of this process.
        depends: Files and folders outside the template whose content decides the output, such as modules that a script
            imports. The program, and the files that the command names by absolute paths, count already.
        precision: A lower bound on the relative error of the data. It is seldom needed, as their noise is measured.
        comm: The ranks that share the model, of which the first makes the runs; or one of several `groups`.

    Attributes:
        failures: The number of this group's calls that failed.
        reused: The number of calls that an earlier run answered, on the rank that makes the runs.
        folder: Its subfolder `failed` has the log and the files of each run that failed.

    Raises:
        InputError: If the program or the template is not found, or a file's name leads out of the run's folder.
    """

    def __init__(
        self,
        command: PathLike | Sequence[PathLike | float],
        *,
        write: Callable[[Values, Path], object] | str,
        output: str | Sequence[str],
        timeout: float | None,
        read: Callable[..., ArrayLike] | None = None,
        template: PathLike | None = None,
        folder: PathLike = "runs",
        workers: int = 1,
        size: int | None = None,
        sensors: Sensors | None = None,
        stdin: str | None = None,
        stdout: str | None = None,
        env: Mapping[str, str] | None = None,
        depends: PathLike | Sequence[PathLike] = (),
        precision: float = 1e-15,
        comm: MPI.Comm = MPI.COMM_SELF,
    ) -> None:
        super().__init__(timeout=timeout, workers=workers, comm=comm, precision=precision, sensors=sensors)
        if not (read is None or callable(read)):
            raise InputError(f"read must be a function of the output file's path, not {read!r}")
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"folder must be a path, not {folder!r}")
        self._write = write if callable(write) else name_in_folder("write, unless it is a function,", write)
        self._read, self._size = read or read_numbers, None if size is None else whole_number("size", size, 1)
        self.folder, self.reused, self._retries = Path(folder).expanduser().resolve(), 0, False
        self._ends_with_line: set[str] = set()  # the output files that a good run has ended so
        comm.barrier()  # one rank may just have written the template
        with collective_errors(comm):
            self._command = Command(
                command,
                output=output,
                template=template,
                stdin=stdin,
                stdout=stdout,
                env=env,
                depends=depends,
                skipped=self.folder,
            )
            if self._write in self._command.output:
                raise InputError(
                    f"{write} cannot be both input and output: unchanged, it would pass for a result"
                )
            self._runs = RunFolder(self.folder)

    @property
    def trial_runs(self) -> int:  # type: ignore[override]
        """One run alone does not show the number of data, since its output may be short."""
        return 2 if self._size is None else 1

    def expect(self, count: int) -> None:
        self._size = count

    def bind(self, prior: Prior) -> Forward:
        self._runs.excuse_outage()
        return super().bind(prior)

    def __call__(self, parameter: ParameterLike) -> np.ndarray:
        """Return the program's data as a flat array. A run that failed before is made again."""
        self._retries = True
        try:
            return super().__call__(parameter)
        finally:
            self._retries = False

    def _delegate(self, arguments: list[Values]) -> list[Outcome]:
        with closing(Lifeline()) as lifeline:

            def outcome(argument: Values) -> Outcome:
                try:
                    return self._outcome(argument, lifeline, is_last_try=False)
                except (
                    _Stopped
                ):  # A checkpoint that the same signal brings about must not hold a false failure.
                    return self._outcome(argument, lifeline, is_last_try=True)

            return concurrently(lambda each: attempt(outcome, each), arguments, self.workers, lifeline.cut)

    def _outcome(self, parameter: Values, lifeline: Lifeline, *, is_last_try: bool) -> Outcome:
        """Return that of an earlier run with the same input, or else of a new one."""
        command, runs = self._command, self._runs
        lifeline.require_whole()
        with runs.workplace() as place:
            self._prepare(parameter, place / "files")
            identity = command.identity()
            key = command.key(identity, place / "files")
            with runs.claimed(key, lifeline) as lock:
                if (outcome := self._recall(key)) is not None:
                    return outcome
                job = command.job() | {"timeout": self.timeout}
                runs.execute(key, place, job, command.environment(), lock, lifeline)
                if command.identity() != identity:  # the run may have seen either version of a file
                    key = runs.set_aside(key)
                run = runs.find(key, command.output)
                if (run is None or run.code in STOPS) and not is_last_try:
                    raise _Stopped
                if run is None:
                    log = log_of(runs.file(key, place, is_good=False))
                    return SolveError(f"the run of {self._name} was interrupted. {log}")
                return self._judge(key, run)

    def _recall(self, key: str) -> Outcome | None:
        """Return the outcome of the run with this key, unless there is none or it deserves another try."""
        if (run := self._runs.find(key, self._command.output)) is None:
            return None
        is_settled = not self._retries and run.would_fail_again(self.timeout)
        if isinstance(outcome := self._judge(key, run), SolveError) and not is_settled:
            return None
        with _ONE_THREAD:
            self.reused += 1
        return outcome

    @property
    def _name(self) -> str:
        return " ".join(os.path.basename(word) for word in self._command.words[:2])[:60]

    def _prepare(self, parameter: Values, files: Path) -> None:
        if not np.isfinite(flattened(parameter)).all():
            raise SolveError("the parameter is not finite")
        self._command.copy_template(files)
        with _ONE_THREAD:
            if isinstance(self._write, str):
                write_numbers(parameter, files / self._write)
            else:
                self._write(parameter, files)
        self._command.remove_output(files)

    def _judge(self, key: str, run: Run) -> Outcome:
        """Return the data of a run or its failure, and file it accordingly."""
        found = run.fault or self._parse(run.place / "output")
        place = self._runs.file(key, run.place, is_good=not isinstance(found, str))
        if not isinstance(found, str):
            return found
        return (TimedOut if run.code is None else SolveError)(
            f"{self._name} failed: {found}. {log_of(place)}"
        )

    def _parse(self, folder: Path) -> np.ndarray | str:
        """Return the data in a run's output, or else what is wrong with it."""
        try:
            endings = {name: ending(folder / name) for name in self._command.output}
            with _ONE_THREAD:
                data = result_of(
                    "read", lambda paths: self._read(*paths), [folder / n for n in self._command.output]
                )
        except MemoryError:
            raise
        except Exception as error:
            return f"its output could not be read ({type(error).__name__}: {error})"
        if not len(data) or len(data) != (self._size or len(data)):
            return f"its output has {len(data)} numbers" + (f", and not {self._size}" if self._size else "")
        if not np.isfinite(data).all():
            return "its output has numbers that are not finite"
        for name, end in endings.items():
            if end == "number" and name in self._ends_with_line:  # 1.5E+0 would pass for 1.5E+03
                return f"{name} seems to be cut off in a number, since other runs end its last line"
        self._ends_with_line.update(name for name, end in endings.items() if end == "line")
        return data
