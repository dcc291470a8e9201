"""The base of all results: what `save`, `load`, `plot`, `tabulate` and `start=` ask of one."""

from contextlib import suppress
from dataclasses import dataclass
from html import escape
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from mpi4py import MPI

from infdim_bayes.core.distributions.base import Distribution, Empirical, HasMaterials, ParameterLike
from infdim_bayes.core.distributions.prior import Prior
from infdim_bayes.core.posterior import Posterior
from infdim_bayes.errors import InputError, SolveError
from infdim_bayes.inference.records import Record, Witness
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.runtime.checks import Array

INTERVAL = {"lower": 0.025, "upper": 0.975}
"""The quantiles that are shown and stored: the ends of the central 95 % credible interval."""
NOT_CONVERGED = "NOT converged"
"""The words that mark a result which failed its own checks."""
MAX_PRINTED_ENTRIES = 12
"""The most entries of a list that are printed. So many numbers fill about one line."""

RESULT_TYPES: dict[str, type["Result"]] = {}
"""The classes of results by their `kind`. Loading a file makes only these."""


@dataclass(frozen=True, eq=False)
class WarmStart:
    """What an earlier result offers to an algorithm that starts from it, perhaps on another mesh.

    Attributes:
        parameter: The mean or the MAP point, as a vector of the parameter m.
        posterior: The problem of the earlier result, if that is at hand.
        whitened: The centre in the earlier prior's whitened coordinate z, if it is known.
        eigenvalues: Those of the misfit's whitened Hessian there, in descending order, if they are known.
        eigenvectors: Those that belong to the `eigenvalues`.
        prior: The prior whose `physical` gives the parameter, if that may differ from the posterior's.
    """

    parameter: Block
    posterior: Posterior | None = None
    whitened: Block | None = None
    eigenvalues: Array | None = None
    eigenvectors: Block | None = None
    prior: Prior | None = None


class _Default:
    """The default of an instance's attribute, which a dataclass does not take for the default of its own field."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            raise AttributeError("only instances have this attribute")
        return self._value


def _default(value: object) -> Any:
    return _Default(value)


class Result(HasMaterials):
    """The base of all results. A result shows as a table, in a notebook too, and `save`, `plot` and `tabulate` take it.

    A subclass needs only a `title` and a `summary`. If it is a distribution of the parameter too, it is shown by its
    mean, its standard deviation and its interval, and `load` gives those back as `StoredFields`. To come back as
    itself, it states its own `kind`, `to_record` and `from_record`.

    Attributes:
        title: The heading of its printed form and of its report.
        kind: The name under which files know its class.
        default_plot: The `kind` of picture that `plot` draws unless it is told otherwise.
        posterior: The problem that it answers, or None if it does not hold one.
        converged: Whether the computation met its own test of being finished.
        settings: The seed and the options that made it.
        assessment: The last result of `assess` for it and its own posterior, or None.
        witness: One solve of the model from the computation, by which `load` recognises that model, or None.
    """

    title: str = "Result"
    kind: ClassVar[str] = "fields"
    default_plot: ClassVar[str] = "overview"
    posterior: Posterior | None = _default(None)
    converged: bool = _default(True)
    settings: dict[str, Any] = _default(MappingProxyType({}))
    assessment: "Result | None" = _default(None)
    witness: Witness | None = _default(None)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" not in vars(cls):
            return
        other = RESULT_TYPES.get(cls.kind, cls)
        if other.__qualname__ != cls.__qualname__:  # a notebook may define one class again
            raise TypeError(f"{cls.__name__} and {other.__name__} have the same kind, {cls.kind!r}")
        RESULT_TYPES[cls.kind] = cls

    def summary(self) -> dict[str, Any]:
        """Return the numbers that describe this result. It needs no communication.

        Returns:
            Numbers, texts and lists of those, by their names.
        """
        raise NotImplementedError(f"{type(self).__name__} has no summary")

    def _shown(self) -> tuple[str, dict[str, Any], str]:
        """Return the heading, the rows and the closing remark that people see. It needs no communication."""
        return self.title if self.converged else f"{self.title} ({NOT_CONVERGED})", self.summary(), ""

    def __repr__(self) -> str:
        heading, rows, remark = self._shown()
        return describe(heading, rows) + (f"\n{remark}" if remark else "")

    def _repr_html_(self) -> str:
        """Return the printed form for a notebook, in which no text becomes markup or mathematics."""
        if type(self).__repr__ is not Result.__repr__:
            return f"<pre>{escape(repr(self))}</pre>"
        (heading, rows, remark), left = self._shown(), 'style="text-align: left"'
        lines = (
            f"<tr><th {left}>{escape(str(name))}</th><td {left}>{escape(readable(value))}</td></tr>"
            for name, value in rows.items()
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(heading)}</strong></p>'
            f"<table>{''.join(lines)}</table>{f'<p>{escape(remark)}</p>' if remark else ''}</div>"
        )

    @property
    def subject(self) -> "Result":
        """The result whose fields are shown: this one, or the approximation that it judges or has chosen."""
        return self

    @property
    def distribution(self) -> Distribution | None:
        """The distribution of the parameter that this result is or holds, or None."""
        if isinstance(self, Distribution):
            return self
        return None if self.subject is self else self.subject.distribution

    @property
    def prior(self) -> Prior | None:
        """The prior that this result belongs to, or None."""
        return None if self.posterior is None else self.posterior.prior

    @property
    def comm(self) -> MPI.Comm:
        """The ranks that hold this result together. Each rank holds one of plain numbers on its own."""
        if self.posterior is not None:
            return self.posterior.comm
        if (distribution := self.distribution) is not None:
            return distribution.space.groups.world_of(distribution.space.comm)
        return MPI.COMM_SELF

    def statistics_of_parameter(self) -> dict[str, Block]:
        """Return the vectors that stand for the parameter in tables, pictures and files. Collective.

        Returns:
            "map"; or "mean", "std" and, where quantiles are known, "lower" and "upper"; or nothing.
        """
        if (distribution := self.distribution) is None:
            return {}
        columns = {"mean": distribution.local_mean(), "std": np.sqrt(distribution.local_variance())}
        if distribution.has_quantiles:
            columns |= {name: distribution.local_quantile(level) for name, level in INTERVAL.items()}
        return {name: Block(distribution.space, column) for name, column in columns.items()}

    def table(self) -> pd.DataFrame | None:
        """Return the table of what this result says besides the parameter, such as a row for each output.

        Returns:
            The table, or None if the result has none.
        """
        return None

    def hessian_eigenvalues(self) -> Array | None:
        """Return the eigenvalues of the change of precision against the prior.

        Returns:
            Those that were kept, in descending order, or None if the result has none.
        """
        return None

    def predicted_data(self) -> Array | None:
        """Return the model's data at the MAP point; or else at the mean, which costs a solve. Collective.

        Returns:
            One number for each datum, or None if there is no such point or the model fails there.
        """
        if self.posterior is not None:
            with suppress(SolveError, InputError):
                if (point := self._mean_for_model(self.posterior.prior)) is not None:
                    with self.posterior.forward.at(point) as here:
                        return here.value
        return None

    def _mean_for_model(self, prior: Prior) -> Block | None:
        """Return the mean in the Gaussian coordinate x, which the posterior's forward map takes."""
        if (distribution := self.distribution) is None:
            return None
        return prior.coordinate(Block(distribution.space, distribution.local_mean()), "the mean")

    def implied_witnesses(self) -> list[Witness]:
        """Return the solves that the result's own numbers imply. Collective.

        Returns:
            The witnesses by which a file that stored none still recognises its model.
        """
        return []

    def as_start(self) -> WarmStart:
        """Return what an algorithm can use when it gets this result as its `start`.

        Returns:
            The centre of this result, with the curvature there if that is known.

        Raises:
            InputError: If the result holds no value of the parameter.
        """
        if self.subject is not self:
            return self.subject.as_start()
        if (distribution := self.distribution) is None:
            raise InputError(f"start must be a field or a result that holds one, not a {type(self).__name__}")
        return WarmStart(Block(distribution.space, distribution.local_mean()), self.posterior)

    def to_record(self) -> Record:
        """Return what `from_record` needs. `save` adds the summary and `statistics_of_parameter`. Collective.

        Returns:
            A record whose `numbers` have a section named by `kind`.
        """
        record = Record({self.kind: {}})
        if isinstance(distribution := self.distribution, Empirical):
            record.vectors["draws"], record.arrays["weights"] = distribution.draws.block, distribution.weights
        return record

    @classmethod
    def from_record(cls, record: Record, posterior: Posterior) -> Self:
        """Return the result that `to_record` stored. Collective.

        Args:
            record: What was stored, with its vectors in the space of the posterior's prior.
            posterior: The result's own, which `load` has checked. A result without vectors may get None.

        Returns:
            The same result again.
        """
        raise NotImplementedError(f"{cls.__name__} has no from_record")


type Start = Result | Distribution | ParameterLike | None
"""Where an algorithm starts: an earlier result from any mesh, a value of the parameter, or None for the prior mean."""


def sizes_of(posterior: Posterior) -> dict[str, Any]:
    """Return the first numbers of a summary: those of unknowns and of data, and the weight."""
    return {
        "parameters": posterior.prior.space.size,
        "observations": posterior.forward.size,
        "weight": posterior.weight,
    }


def diagnosis_of(faults: list[str]) -> str:
    """Return the sentence that says whether a sampler converged, from the checks that it failed."""
    return f"{NOT_CONVERGED}: {'; '.join(faults)}" if faults else "converged"


def describe(title: str, numbers: dict[str, Any]) -> str:
    """Return a summary as a table for people."""
    width = max([20, *map(len, numbers)]) + 2
    return "\n".join([title, *(f"  {name:{width}}{readable(value)}" for name, value in numbers.items())])


def readable(value: object) -> str:
    """Return a value as text, with numbers to six digits and no more than the start of a long list."""
    if isinstance(value, list):
        entries = [readable(entry) for entry in value[:MAX_PRINTED_ENTRIES]]
        if len(value) > MAX_PRINTED_ENTRIES:
            entries.append("...")
        return f"[{', '.join(entries)}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
