"""The accuracy that an algorithm asks of the solves inside it. Direct solves are exact, unless it says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

TIGHTEST = 1e-12
"""This relative tolerance is the default, and the least. It leaves four digits for rounding, by judgement."""


@dataclass
class SolveTolerance:
    """This is what solves must meet within one `solve_tolerance` block.

    Attributes:
        rtol: The factor by which an iteration must reduce its preconditioned residual.
        may_reuse: Whether the preconditioner of an earlier matrix may serve. Results then depend on the history.
        was_used: Whether any solve in the block was by multigrid or rounded, and so only as accurate as `rtol`.
        may_round: Whether a direct solve may read its factors in single precision. Inner blocks do not inherit it.
    """

    rtol: float = TIGHTEST
    may_reuse: bool = False
    was_used: bool = False
    may_round: bool = False


_current = ContextVar("solve_tolerance", default=SolveTolerance())  # noqa: B039


def current_tolerance() -> SolveTolerance:
    """Return the tolerance of the innermost `solve_tolerance` block."""
    return _current.get()


@contextmanager
def solve_tolerance(
    rtol: float, *, may_reuse: bool = False, may_round: bool = False
) -> Iterator[SolveTolerance]:
    """Let the solves within the block stop at this relative error."""
    outer = current_tolerance()
    inner = SolveTolerance(max(rtol, TIGHTEST), may_reuse or outer.may_reuse, may_round=may_round)
    try:
        _current.set(inner)
        yield inner
    finally:
        _current.set(outer)


_is_precision_full = ContextVar("full_precision", default=False)


def is_precision_full() -> bool:
    """Return whether this is within a `full_precision` block."""
    return _is_precision_full.get()


@contextmanager
def full_precision() -> Iterator[None]:
    """Let models that choose their own precision work in double, with derivatives that are exact to rounding.

    A linearisation keeps the precision in which it was made.
    """
    token = _is_precision_full.set(True)
    try:
        yield
    finally:
        _is_precision_full.reset(token)
