"""Handing options to PETSc without leaving them in its global database."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from petsc4py import PETSc

from ..errors import InputError

type Options = dict[str, Any]


def collect_options(given: Mapping[str, Any] | None, prefix: str) -> Options:
    """The `given` options, overridden by those with `prefix` in PETSc's database (PETSC_OPTIONS)."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"petsc_options must be a dict such as {{'pc_type': 'lu'}}, not {given!r}")
    database = PETSc.Options(prefix)
    outside = {name: database.getString(name) or None for name in database.getAll()}
    return {str(name).lstrip("-"): value for name, value in (given or {}).items()} | outside


@contextmanager
def installed(options: Options, prefix: str) -> Iterator[None]:
    """Keep `options` in the database while the body runs. PETSc reads some of them as late as a set-up."""
    database = PETSc.Options(prefix)
    for name, value in options.items():
        database[name] = value
    try:
        yield
    finally:
        for name in options:
            del database[name]


def reason_name(reasons: type, code: int) -> str:
    """PETSc's name for a convergence code."""
    names = (name for name, value in vars(reasons).items() if name.startswith("DIVERGED") and value == code)
    return next(names, str(code))


def petsc_message(error: PETSc.Error) -> str:
    """The lines of a PETSc error that say what is wrong, without its call stack."""
    lines = [line.split("] ", 1)[-1] for line in str(error).splitlines() if "() at " not in line]
    return "; ".join(line for line in lines[1:] or lines if line.strip())
