"""What is run: a program with its arguments, its template and its environment; and the key that identifies a run."""

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from infdim_bayes.errors import InputError

type PathLike = str | os.PathLike[str]

LAUNCHER_VARIABLES = (
    *("PMI_", "PMIX_", "HYDRA_", "HYDI_", "I_MPI_HYDRA_", "OMPI_", "ORTE_", "PRTE_", "PALS_"),
    *("MPI_LOCALNRANKS", "MPI_LOCALRANKID", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"),
)
"""With a variable that starts so, a simulator that uses MPI would try to join the job that runs the library."""
SETTLED = 2.0
"""The seconds after which a file's times show any further change, even on a file system with a coarse clock."""


class Command:
    """A program, and all that decides its output apart from the parameter. `ExternalModel` describes the arguments.

    Args:
        skipped: A folder that is no part of the template or of `depends`, even if it lies there.
    """

    def __init__(
        self,
        words: PathLike | Sequence[PathLike | float],
        *,
        output: str | Sequence[str],
        template: PathLike | None,
        stdin: str | None,
        stdout: str | None,
        env: Mapping[str, str] | None,
        depends: PathLike | Sequence[PathLike],
        skipped: Path,
    ) -> None:
        self.output = list(
            dict.fromkeys(name_in_folder("output", name) for name in _listed("output", output))
        )
        if not self.output:
            raise InputError("output must name a file that the program writes")
        self.stdin = None if stdin is None else name_in_folder("stdin", stdin)
        self.stdout = None if stdout is None else name_in_folder("stdout", stdout)
        self.template, self._skipped = None if template is None else _existing("template", template), skipped
        if self.template is not None and (
            not self.template.is_dir() or self.template.is_relative_to(skipped)
        ):
            raise InputError(f"template must be a folder, and not that of the runs, but is {self.template}")
        if not (env is None or isinstance(env, Mapping)):
            raise InputError(f"env must be a dict of variables, not {env!r}")
        self.variables = {str(name): str(value) for name, value in (env or {}).items()}
        given = _listed("command", words)
        if not given or not all(isinstance(word, str | os.PathLike | int | float) for word in given):
            raise InputError(f"command must be a list of the program and its arguments, not {words!r}")
        self.program = self._find(given[0])
        arguments = [
            os.path.abspath(each) if isinstance(each, os.PathLike) else str(each) for each in given[1:]
        ]
        self.words = [self.program, *arguments]
        self._depends = [_existing("depends", each) for each in _listed("depends", depends)]
        self._depends += [  # a launcher, such as mpirun, is given the simulator's name
            Path(found) for word in arguments if os.sep not in word and (found := self._on_path(word))
        ]
        self._hashes: dict[Path, tuple[tuple[int, ...], str]] = {}

    def _find(self, given: PathLike | float) -> str:
        """Return the program's path: within a run's folder if the template has it, and otherwise absolute."""
        name = os.path.expanduser(given if isinstance(given, os.PathLike) else str(given))
        if isinstance(given, os.PathLike) and os.path.isfile(name):
            name = os.path.abspath(name)
        inside = None if self.template is None or name.startswith(("/", "..")) else self.template / name
        if inside is not None and inside.is_file():
            _require_executable(inside)
            return os.path.join(".", os.path.normpath(name))
        if found := self._on_path(name):
            return found
        if os.path.isfile(name):
            _require_executable(Path(name))
            hint = f". For the one in the current folder, write './{name}'"
        elif " " in name and not isinstance(given, os.PathLike):
            hint = ". No shell is used, so give the program and any arguments as items of a list"
        else:
            hint = ""
        raise InputError(f"there is no executable {name!r} in the template or on the PATH{hint}")

    def _on_path(self, name: str) -> str | None:
        found = shutil.which(name, path=self.environment().get("PATH"))
        return found and os.path.abspath(found)

    def environment(self) -> dict[str, str]:
        """Return this process's variables without those of the MPI launcher, and with the user's."""
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(LAUNCHER_VARIABLES) or name.startswith("OMPI_ALLOW_")
        } | self.variables

    def job(self) -> dict[str, Any]:
        """Return what the supervisor needs to know."""
        names = {"output": self.output, "stdin": self.stdin, "stdout": self.stdout}
        return {"program": self.program, "command": self.words} | names

    def copy_template(self, files: Path) -> None:
        """Make a run's folder as a copy that may be written to. A link is copied as what it leads to."""
        files.mkdir()
        for name, source in self._tree(self.template) if self.template else ():
            if source.is_dir():
                (files / name).mkdir()
            else:
                shutil.copy2(source, files / name)
                (files / name).chmod(source.stat().st_mode | stat.S_IWUSR)

    def remove_output(self, files: Path) -> None:
        """Remove old output from a run's folder, so that only the program can have written what is read."""
        for name in self.output:
            (files / name).unlink(missing_ok=True)

    def identity(self) -> list[Any]:
        """Return the command, and the hashes of the files outside a run's folder on which it is known to depend."""
        named = [text for word in self.words for text in (word, word.partition("=")[2])]
        paths = [Path(text) for text in named if os.path.isabs(text) and os.path.isfile(text)]
        for each in self._depends:
            paths += [path for _, path in self._tree(each)] if each.is_dir() else [each]
        hashes = [(str(path), self._known_hash(path)) for path in paths if path.is_file()]
        return [self.job(), sorted(self.variables.items()), hashes]

    def key(self, identity: list[Any], files: Path) -> str:
        """Return the name of the run of this `identity` on these input files."""
        inputs = [(name, _hash(path) if path.is_file() else "") for name, path in self._tree(files)]
        return hashlib.sha256(json.dumps([identity, inputs]).encode()).hexdigest()[:32]

    def _known_hash(self, path: Path) -> str:
        found = path.stat()
        mark = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        if path in self._hashes and self._hashes[path][0] == mark:
            return self._hashes[path][1]
        is_settled, content = time.time() - found.st_ctime > SETTLED, _hash(path)
        if is_settled:
            self._hashes[path] = mark, content
        return content

    def _tree(
        self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()
    ) -> Iterator[tuple[str, Path]]:
        """Yield the relative names and the paths of all files and folders within one, in a fixed order."""
        if (real := folder.resolve()) in above:
            raise InputError(f"{folder} is a link to a folder that holds it")
        for path in sorted(folder.iterdir()):
            if path.is_file():
                yield prefix + path.name, path
            elif path.is_dir() and path.name != "__pycache__" and path.resolve() != self._skipped:
                yield prefix + path.name, path
                yield from self._tree(path, f"{prefix}{path.name}/", (*above, real))


def _require_executable(path: Path) -> None:
    if not os.access(path, os.X_OK):
        raise InputError(f"{path} is not executable; use chmod +x, or put its interpreter first")


def _hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | os.PathLike):
        return [given]
    if not isinstance(given, Sequence):
        raise InputError(f"{name} must be a name or a list, not {given!r}")
    return list(given)


def _existing(name: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike) or not (path := Path(given).expanduser()).exists():
        raise InputError(f"{name} must be a path that exists, but is {given!r}")
    return path.resolve()


def name_in_folder(argument: str, given: Any) -> str:
    """Return the name of a file within a run's folder, or raise `InputError` if it leads elsewhere."""
    path = PurePosixPath(given if isinstance(given, str | os.PathLike) else "")
    if path.is_absolute() or not path.parts or ".." in path.parts:
        raise InputError(f"{argument} must name a file within the run's folder, not {given!r}")
    return str(path)
