"""Writing an algorithm's state at intervals and on SIGTERM, and resuming from it."""

import json
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from infdim_bayes.core.posterior import Evaluation, Posterior
from infdim_bayes.errors import InputError
from infdim_bayes.inference.records import Witness
from infdim_bayes.inference.restart.fingerprint import (
    Fingerprint,
    fingerprint,
    fingerprint_difference,
    first_difference,
)
from infdim_bayes.inference.restart.packing import Packer, block_columns, unpack
from infdim_bayes.inference.restart.problem_marks import Marks, model_difference, upgrade_hint
from infdim_bayes.inference.restart.row_files import RowFiles, write_rows
from infdim_bayes.inference.restart.witness import predictions_agree, probe
from infdim_bayes.runtime.checks import finite_array
from infdim_bayes.runtime.collectives import all_ranks, collective_errors, on_root
from infdim_bayes.runtime.files import locked, replacing, write_durably

logger = logging.getLogger("infdim_bayes")

FORMAT = 1
OWNER = "infdim_bayes_checkpoint"
"""The key of a manifest that shows it to be a checkpoint's. Its value is the format."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder for an algorithm's state, which is written at intervals, on SIGTERM and at the end.

    A run that finds its own state there resumes from it, on any number of ranks.

    Attributes:
        folder: Where the state is kept. All ranks must see it.
        every: The seconds between two writes.

    Raises:
        InputError: If `folder` is not a path, or `every` is not a number from 0.
    """

    folder: str | os.PathLike[str]
    every: float = 300.0

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise InputError(f"checkpoint must be a folder or a Checkpoint, not {self.folder!r}")
        if (every := finite_array("every", self.every)).ndim or every < 0:
            raise InputError(f"every must be a number of seconds, not {self.every!r}")


type Destination = Checkpoint | str | os.PathLike[str] | None
"""What users give as `checkpoint`: a `Checkpoint`, a folder, or None for no checkpoints."""

type State = dict[str, Any]
"""An algorithm's state, of values that a `Packer` takes. Its keys are part of the file format."""


class Checkpointer:
    """One algorithm's checkpoints, as a context manager. Without a destination it does nothing.

    Args:
        destination: Where the checkpoints are kept.
        name: That of the algorithm's files in the folder.
        posterior: The problem, which a run that resumes must have too.
        settings: What else a run that resumes must have in common with this one.
        sibling: Another checkpointer of this posterior, whose marks are reused. That saves a solve.

    Attributes:
        is_on: Whether there is a destination.
        witness: The solve near the prior mean by which the checkpoints know their model.
    """

    def __init__(
        self,
        destination: Destination,
        name: str,
        posterior: Posterior,
        settings: Mapping[str, Any] | None = None,
        sibling: "Checkpointer | None" = None,
    ) -> None:
        self.is_on = destination is not None
        self._posterior, self._comm, self._name = posterior, posterior.comm, name
        self._settings = {"weight": posterior.weight, **(settings or {})}
        self._got_sigterm = False
        self._earlier_handler: Any = None
        self.witness: Witness | None = None
        if destination is not None:
            checkpoint = destination if isinstance(destination, Checkpoint) else Checkpoint(destination)
            self._folder, self._every = Path(checkpoint.folder).expanduser().absolute(), checkpoint.every
            self._manifest = self._folder / f"{name}.json"
            self._require_shared_folder()
            self.witness = sibling.witness if sibling else probe(posterior)
            self._problem: Fingerprint = sibling._problem if sibling else fingerprint(posterior, self.witness)
            witnesses = [self.witness] if self.witness else []
            self._marks: Marks = (
                sibling._marks if sibling else Marks.of(posterior.prior, posterior.likelihood, witnesses)
            )

    def _require_shared_folder(self) -> None:
        """Make the folder, and refuse it unless every rank sees a file that rank 0 has in it."""

        def mark() -> Path:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                if self._manifest.exists():
                    return self._manifest  # a full disk must not stop a run from resuming
                (path := self._folder / f".{self._name}-lock").touch()
                return path
            except OSError as error:
                raise InputError(f"cannot keep checkpoints in {self._folder}: {error.strerror}") from None

        if not all_ranks(self._comm, on_root(self._comm, mark).exists()):
            raise InputError(f"not all ranks see the folder {self._folder}; use a shared file system")

    def __enter__(self) -> Self:
        """Start the clock, and put off SIGTERM until the next place from which the run can resume."""
        self._last_write = time.monotonic()
        if self.is_on and threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
            self._earlier_handler = signal.SIG_DFL if earlier is None else earlier
        return self

    def __exit__(self, *exception: Any) -> None:
        """Give SIGTERM its earlier handler back, and pass on a signal that came meanwhile."""
        if self._earlier_handler is not None:
            signal.signal(signal.SIGTERM, self._earlier_handler)
            if self._got_sigterm:
                signal.raise_signal(signal.SIGTERM)

    def save_if_due(self, snapshot: Callable[[], State], *, is_last: bool = False) -> None:
        """Write the `snapshot` if it is time, or if it `is_last`. After SIGTERM, end the process. Collective.

        An algorithm calls this wherever it could resume. A write that fails is logged, and the run goes on.
        """
        if not self.is_on:
            return
        is_due = is_last or self._got_sigterm or time.monotonic() - self._last_write >= self._every
        if all_ranks(self._comm, not is_due):
            return
        try:
            self._write(snapshot())
        except InputError as error:
            if self._comm.rank == 0:
                logger.warning(
                    "The run goes on, but no checkpoint was written in %s: %s", self._folder, error
                )
        self._last_write = time.monotonic()
        self._got_sigterm = not all_ranks(self._comm, not self._got_sigterm)
        if self._got_sigterm:
            raise SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the folder's lock. Each rank solves a problem without a mesh alone, and they may share a folder."""
        with ExitStack() as stack:
            on_root(self._comm, lambda: stack.enter_context(locked(self._folder)))
            yield
            self._comm.Barrier()

    def _write(self, state: State) -> None:
        """Write the state in a new folder, and then name that in the manifest. The old state stays until then."""
        comm, space, packer = self._comm, self._posterior.prior.space, Packer(self._posterior)
        tree = packer.pack(state)
        manifest = {
            OWNER: FORMAT,
            "settings": self._settings,
            "problem": self._problem,
            "marks": packer.pack(self._marks),
            "pieces": space.comm.size,
        }

        def commit() -> None:
            write_durably(
                draft / "arrays.npz", lambda stream: np.savez(stream, *packer.arrays, allow_pickle=False)
            )
            with replacing(self._manifest, draft / "manifest.json") as file:
                file.write_text(json.dumps(manifest | {"folder": draft.name, "tree": tree}))

        with self._locked():
            try:
                draft = Path(on_root(comm, lambda: tempfile.mkdtemp(prefix=self._prefix, dir=self._folder)))
                with collective_errors(comm):
                    if comm.rank < space.comm.size:
                        write_rows(draft, comm.rank, space.labels, packer.blocks)
                on_root(comm, commit)
            finally:
                on_root(comm, self._tidy)

    @property
    def _prefix(self) -> str:
        return f"{self._name}.checkpoint-"

    def _tidy(self) -> None:
        """Remove this algorithm's folders of state, except the one that the manifest names."""
        current = (self._read_manifest() or {}).get("folder")
        for path in self._folder.glob(f"{self._prefix}*"):
            if path.name != current:
                shutil.rmtree(path, ignore_errors=True)

    def _read_manifest(self) -> dict[str, Any] | None:
        if not self._manifest.exists():
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version = manifest[OWNER]
        except (ValueError, TypeError, KeyError):
            raise InputError(
                f"{self._manifest} is not a checkpoint, so it is kept; use another folder"
            ) from None
        if version != FORMAT:
            raise InputError(f"{self._manifest} has the format {version}, which needs a later infdim_bayes")
        return manifest

    def resume(self) -> State | None:
        """Return the last state, or None if there is none. Collective.

        The marks know the model, and a custom misfit, only near the prior mean. So an algorithm whose state is near
        the data goes on to call `confirm_best` or `confirm_iterate`.

        Raises:
            InputError: If the checkpoint is damaged, or is from another problem or other settings.
        """
        if not self.is_on:
            return None
        with self._locked():
            if (manifest := on_root(self._comm, self._read_manifest)) is None:
                return None
            with self._reading():
                difference = self._setting_difference(manifest)
            if difference is None:
                state, marks = self._read(manifest)
        if difference := difference or self._difference(manifest["problem"], marks):
            raise self._refusal(difference)
        return state

    def confirm_best(self, witnesses: Sequence[Witness]) -> None:
        """Refuse the checkpoint unless the model gives the least of a resumed sampler's misfits again. Collective."""
        best = sorted(witnesses, key=lambda each: each.misfit or 0.0)[:1]
        if difference := model_difference(self._posterior, best):
            raise self._refusal(difference)

    def confirm_iterate(self, here: Evaluation, stored_misfit: float) -> None:
        """Refuse the checkpoint unless a resumed search finds its stored w Phi again. If it does, no solve is made."""
        if np.isclose(here.misfit, stored_misfit, rtol=1e-6, atol=0):
            return
        stored = Witness(here.parameter, None, stored_misfit / self._posterior.weight)
        if difference := model_difference(self._posterior, [stored]):
            here.close()
            raise self._refusal(difference)

    def _refusal(self, difference: str) -> InputError:
        return InputError(
            f"the checkpoint {self._manifest} is from a run with another {difference}. "
            f"{upgrade_hint(difference, self._posterior)}"
            "Give each problem its own folder, or delete this one to start afresh"
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Report the errors that a damaged checkpoint causes in the body, on every rank."""
        with collective_errors(self._comm):
            try:
                yield
            except (OSError, EOFError, ValueError, TypeError, LookupError, zipfile.BadZipFile) as error:
                raise InputError(
                    f"the checkpoint {self._manifest} is damaged ({error}); delete it to start afresh"
                ) from None

    def _setting_difference(self, manifest: dict[str, Any]) -> str | None:
        """Name a setting that differs, or the mesh. The state can be read only if there is none."""
        if name := first_difference(manifest["settings"], self._settings):
            return f"{name} ({manifest['settings'][name]}, not {self._settings[name]})"
        return first_difference(manifest["problem"], {"mesh": self._problem["mesh"]})

    def _difference(self, problem: Fingerprint, marks: Marks | None) -> str | None:
        """Name what differs in the posterior."""
        posterior = self._posterior
        if marks is None:
            name = fingerprint_difference(problem, self._problem, posterior, self.witness)
        else:
            name = marks.prior_difference(posterior.prior) or marks.likelihood_difference(posterior)
        if name:
            return name
        probes = marks.witnesses if marks else []
        if not probes or self._is_own_probe(probes[0]):
            return None
        return model_difference(posterior, probes)

    def _is_own_probe(self, stored: Witness) -> bool:
        """Compare with the solve that this run has made already, which saves another."""
        if self.witness is None or self.witness.prediction is None or stored.prediction is None:
            return False
        return predictions_agree(self._posterior, stored.prediction, self.witness.prediction)

    def _read(self, manifest: dict[str, Any]) -> tuple[State, Marks | None]:
        with self._reading():
            folder, pieces = self._folder / Path(manifest["folder"]).name, manifest["pieces"]
            trees = [manifest["tree"], manifest.get("marks")]
            spans = list(block_columns(trees))
        files = RowFiles(folder, pieces, self._posterior.prior.space, self._reading)
        columns = {span: files.read(*span) for span in spans}
        with self._reading(), np.load(folder / "arrays.npz", allow_pickle=False) as arrays:
            state, marks = unpack(trees, self._posterior, arrays, lambda *span: columns[span])
        return state, marks
