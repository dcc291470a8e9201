"""Predictions, checks of the fit, designs, learned settings and users' own results are saved and come back whole."""

import html
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import saved
import ufl
from linear import square
from numpy.testing import assert_allclose, assert_equal
from pandas.testing import assert_frame_equal

import infdim_bayes as ib
from infdim_bayes.core.distributions.base import Empirical, Moments
from infdim_bayes.extend import Record, Samples
from infdim_bayes.inference.restart import problem_marks
from infdim_bayes.io.files import parsing
from infdim_bayes.io.results import hdf5, identity, report
from infdim_bayes.runtime.collectives import on_root

WELLS = ib.Points([[0.2, 0.3], [0.7, 0.6], [0.25, 0.3], [0.2, 0.35]], names=["north", "$mill^{", "east", "7"])
SPRINGS = ib.Points([[0.22, 0.32], [0.5, 0.9]], names=["bad spring", "<b>pond"])
NAMES = [*WELLS.names, *SPRINGS.names]
VALUES = [0.5, -0.3, 0.5, 0.55, 6.0, 0.1]


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: None)


def projection(space, observe, function=lambda m: m):
    """The PDE whose state is the L2 projection of a function of the parameter."""
    return ib.SteadyPDE(
        lambda u, m, v: (u - function(m)) * v * ufl.dx, state=space, parameter=space, observe=observe
    )


@pytest.fixture(scope="module")
def problem(comm):
    space = square(comm)
    model = ib.Stack([ib.DirectModel(parameter=space, observe=each) for each in (WELLS, SPRINGS)])
    posterior = ib.Posterior(
        ib.MaternPrior(space, std=1, length=0.8), model, ib.GaussianNoise(VALUES, std=0.3)
    )
    return space, posterior, ib.laplace(posterior)


def back(folder, comm, result, posterior=None):
    ib.save(folder, result)
    loaded = ib.load(folder, posterior, comm=comm)
    assert (type(loaded), repr(loaded)) == (type(result), repr(result))
    assert_frame_equal(loaded.table(), result.table())
    comm.Barrier()
    return loaded


def page(folder):
    return html.unescape((folder / "report.html").read_text())


@pytest.mark.split
def test_predictions_come_back_with_their_distributions(comm, folder, problem, no_report):
    space, posterior, laplace = problem
    curved = projection(space, SPRINGS[:1], lambda m: m * m)
    chains = ib.sample(posterior, 16, seed=0, start=laplace, method="pcn", warmup=4, chains=2)
    for prediction in (
        ib.predict(laplace, posterior.model),
        ib.predict(laplace, curved, order=2, rank=4),
        ib.predict(laplace, curved, draws=8),
        ib.predict(chains, posterior.model),
    ):
        loaded, level = back(folder, comm, prediction, posterior), prediction.quantile(0.4)
        for name in (
            "mean",
            "std",
            "mean_error",
            "std_error",
            "variance_reduction",
            "skew_shift",
            "converged",
        ):
            assert_equal(getattr(loaded, name), getattr(prediction, name))
        assert_equal(loaded.quantile(0.4), level)
        assert_equal(loaded.probability(above=level), prediction.probability(above=level))
        assert_equal(loaded.probability_error(above=level), prediction.probability_error(above=level))
    assert not loaded.converged


@pytest.mark.split
@pytest.mark.parametrize(
    "labels",
    [
        None,
        list("aabbcd"),
        np.datetime64("2020-01-01") + np.arange(6),
        pd.Series(pd.date_range("2020", periods=6).date),
    ],
)
def test_a_loaded_design_scores_other_layouts(comm, folder, problem, no_report, labels):
    posterior = problem[1]
    criterion = "information" if labels is None else "variance"
    design = ib.design_sensors(
        posterior.prior, posterior.model, 2, std=0.3, labels=labels, criterion=criterion
    )
    loaded, other = back(folder, comm, design), [0, 4] if labels is None else np.asarray(labels)[[0, 4]]
    assert_equal(loaded.chosen, design.chosen)
    assert loaded.score(other) == design.score(other) != design.value
    assert loaded.score(design.chosen) == design.value


@pytest.mark.split
def test_sensors_keep_their_names_in_every_table_and_report(comm, folder, problem):
    space, stacked, laplace = problem
    listed = ib.Posterior(stacked.prior, projection(space, [WELLS, SPRINGS]), stacked.likelihood)
    for posterior, fit in ((stacked, laplace), (listed, ib.laplace(listed))):
        check, prediction = ib.check_fit(fit), ib.predict(fit, posterior.model)
        design = ib.design_sensors(fit, posterior.model, 2, std=0.3)
        assert check.suspect_names == ["bad spring"]
        assert ib.tabulate(check)["name"].tolist() == ib.tabulate(prediction)["name"].tolist() == NAMES
        assert ib.tabulate(design)["name"].tolist() == [NAMES[row] for row in design.chosen]
        assert_allclose(ib.tabulate(prediction)["mean"], posterior.model(fit.mean), atol=1e-10)
    ib.save(folder / "fit", laplace.map)
    assert pd.read_csv(folder / "fit" / "fit.csv")["name"].tolist() == NAMES
    for result in (check, prediction, design):
        loaded = back(folder, comm, result)
        names = result.table()["name"].tolist()
        assert pd.read_csv(folder / "table.csv", dtype=str)["name"].tolist() == names
        assert all(f"<td>{name}</td>" in page(folder) for name in names)
        assert page(folder).count("<img") == 1
        assert result is not check or "the worst first: bad spring." in page(folder)
        assert len(ib.plot(loaded).axes) == 1
        with pytest.raises(ib.InputError, match=f"this {type(result).__name__} has no fields to draw"):
            ib.plot(loaded, kind="fields")
        with pytest.raises(ib.InputError, match="start must be a field or a result that holds one"):
            ib.find_map(stacked, start=loaded)
        comm.Barrier()


@pytest.mark.split
def test_learned_settings_come_back_with_their_approximation(comm, folder, problem):
    prior, model = problem[1].prior, problem[1].model

    def build(noise):
        return ib.Posterior(prior, model, ib.GaussianNoise(VALUES, std=noise))

    learned = ib.learn(build, {"noise": 2.0})
    loaded = back(folder, comm, learned, build(**learned.values))
    assert (loaded.intervals(0.8), loaded.errors) == (learned.intervals(0.8), learned.errors)
    assert_allclose(saved.numbers(loaded), saved.numbers(learned), rtol=1e-9, atol=1e-12)
    assert ib.compare({"a": loaded, "b": learned})["probability"].tolist() == [0.5, 0.5]
    assert "Do the data determine the settings?</strong> Yes." in page(folder)
    assert ib.load(folder, comm=comm).summary()["noise"] == learned.values["noise"]
    with pytest.raises(ib.InputError, match=f"another noise.*{learned.values['noise']}"):
        ib.load(folder, build(2.0))
    if figure := ib.plot(loaded):
        down, up = (line.get_xydata() for line in figure.axes[0].lines[:2])
        ends = [np.interp(1.96**2 / 2, -side[:, 1], side[:, 0]) for side in (down, up)]
        assert_allclose(ends, learned.intervals()["noise"], rtol=1e-3)


def test_a_stack_of_named_and_unnamed_data_keeps_its_table(comm, folder, problem):
    _, posterior, _ = problem
    model = ib.Stack([posterior.model, ib.DirectModel(parameter=problem[0], observe=ib.Points([[0.9, 0.1]]))])
    fit = ib.laplace(ib.Posterior(posterior.prior, model, ib.GaussianNoise([*VALUES, 9.0], std=0.3)))
    loaded = back(folder, comm, ib.check_fit(fit))
    assert set(loaded.suspect_names) == {"bad spring", "row 6 (counting from 0)"}
    assert loaded.table()["name"].fillna("").tolist() == [*NAMES, ""]
    assert "<th>row (from 0)</th>" in page(folder) and "<td>nan</td>" not in page(folder)


class Resampled(ib.Result, Empirical):
    """A user's result that says no more than it must."""

    title = "Resampled"

    def __init__(self, posterior, draws):
        weights = np.arange(1.0, draws.width + 1)
        Empirical.__init__(self, Moments.none(draws.space).added(draws, weights), draws, weights)
        self.posterior = posterior

    def summary(self):
        return {"draws": len(self.draws)}


@dataclass(repr=False)
class Score(ib.Result):
    """A user's result that comes back as itself."""

    posterior: ib.Posterior
    score: float

    title, kind = "Score", "test score"

    def summary(self):
        return {"score": self.score}

    def to_record(self):
        return Record({self.kind: self.summary()})

    @classmethod
    def from_record(cls, record, posterior):
        return cls(posterior, record.numbers[cls.kind]["score"])


@pytest.mark.split
def test_results_of_a_users_own_class(comm, folder, problem, no_report):
    _, posterior, laplace = problem
    own = Resampled(posterior, laplace.sample(12, seed=1).block)
    at_sensors = np.array([posterior.model(draw) for draw in own.draws])
    samples = Samples(posterior, own.draws, log_weights=np.log(own.weights))
    ib.save(folder, samples)
    prediction = ib.predict(ib.load(folder, posterior), posterior.model)
    assert_allclose(prediction.mean, own.weights @ at_sensors, atol=1e-10)
    assert (ib.plot(own) is None) == (comm.rank > 0)
    ib.save(folder, own)
    fields = ib.load(folder, posterior)
    assert (fields.title, fields.summary()) == ("Resampled", {"draws": 12})
    assert_allclose(ib.tabulate(fields, WELLS)["mean"], own.weights @ at_sensors[:, :4], atol=1e-10)
    assert_equal((fields.draws.array, fields.weights), (own.draws.array, own.weights))
    other = ib.Posterior(posterior.prior, posterior.model, ib.GaussianNoise(VALUES, std=0.4))
    for result in (own, Score(posterior, 0.25)):
        ib.save(folder, result)
        with pytest.raises(ib.InputError, match="another noise"):
            ib.load(folder, other)
    assert ib.load(folder, posterior) == Score(posterior, 0.25)
    with pytest.raises(TypeError, match="same kind"):
        type("Rival", (ib.Result,), {"kind": "laplace"})


@pytest.mark.parametrize(
    ("verdict", "gap", "grade", "faults"),
    [
        ("The approximation is as good as the posterior: use it.", 0.0, "good", []),
        ("The gap may be larger than stated: one; two.", 0.0, "doubtful", ["one", "two"]),
        ("The approximation is rough.", 3.0, "bad", []),
    ],
)
def test_an_assessment_of_format_1_gets_its_grade(comm, folder, no_report, verdict, gap, grade, faults):
    def unpack():
        shutil.unpack_archive(
            Path(__file__).parents[1] / "stored" / "results-1.tar.xz", folder, filter="data"
        )
        with h5py.File(folder / "assessment" / "result.h5", "r+") as file:
            numbers = json.loads(file.attrs["numbers"])
            numbers["assessment"] |= {"verdict": verdict, "gap": gap, "gap_error": 0.01}
            file.attrs["numbers"] = np.bytes_(json.dumps(numbers))

    on_root(comm, unpack)
    loaded = ib.load(folder / "assessment", saved.problem(comm))
    assert (loaded.grade, loaded.faults) == (grade, faults)
    assert "no other mode was looked for" in loaded.approximation.assessment.faults


def test_a_lack_of_memory_is_not_taken_for_anything_else(comm, folder, problem, no_report, monkeypatch):
    def exhausted(*_):
        raise MemoryError("8 TB")

    with pytest.raises(MemoryError), parsing("a mesh"):
        exhausted()
    _, posterior, laplace = problem
    ib.save(folder, laplace)
    monkeypatch.setattr(hdf5.datasets, "read_slab", exhausted)
    with pytest.raises(MemoryError, match="8 TB"):
        ib.load(folder, posterior)
    monkeypatch.setattr(identity, "reproduces", exhausted)
    with pytest.raises(MemoryError, match="8 TB"):
        ib.save(folder, laplace)
    custom = ib.CustomLikelihood(exhausted, gradient=exhausted, hessian=exhausted)
    with pytest.raises(MemoryError, match="8 TB"):
        problem_marks._responses(custom, np.zeros(2), np.ones(2))
