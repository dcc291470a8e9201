"""What results say of the materials of a level set: probabilities, areas and values, and the files that show them."""

import json
import xml.etree.ElementTree as ET
from html import escape

import numpy as np
import pandas as pd
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.special import expit, ndtr
from scipy.stats import multivariate_normal

import infdim_bayes as ib
from infdim_bayes.fem.field_space import FieldSpace
from infdim_bayes.inference.sampling.smc import Particles
from infdim_bayes.linalg.blocks import Block
from infdim_bayes.linalg.random import Key
from infdim_bayes.materials import chains, refinement
from infdim_bayes.materials.areas import Areas
from infdim_bayes.materials.deadline import NEVER
from infdim_bayes.materials.features import Features
from infdim_bayes.materials.linearized import LinearModel, Reduction

NAMES = ["_sand\u00a0$x^\udce9", "<b>=clay</b>\x07", "=é/1"]
WELLS = np.stack(np.meshgrid(*[np.linspace(0.1, 0.9, 5)] * 2), axis=-1).reshape(-1, 2)


def square(comm, cells=6):
    return fem.functionspace(mesh.create_unit_square(comm, cells, cells), ("Lagrange", 1))


def named_posterior(space):
    values = dict(zip(NAMES, [1.0, 5.0, ib.Positive(ib.Gaussian(-1.0, std=0.3))], strict=True))
    prior = ib.LevelSet(ib.MaternPrior(space, std=1, length=0.7), values)
    readings = np.where(WELLS[:, 0] > 0.6, 5.0, np.where(WELLS[:, 1] > 0.6, 0.3, 1.0))
    model = ib.DirectModel(parameter=space, observe=ib.Points(WELLS))
    return ib.Posterior(prior, model, ib.LogNormalNoise(readings, std=0.3))


@pytest.fixture(scope="module")
def approximation(comm):
    result = ib.laplace(named_posterior(square(comm)))
    result.materials(draws=64)
    return result


def graded(comm, cell):
    """Return a unit interval, square or cube whose cells grow along x, and whose inner vertices are displaced."""
    kind = mesh.CellType[cell]
    if cell == "interval":
        box = mesh.create_unit_interval(comm, 7)
    elif cell in ("triangle", "quadrilateral"):
        box = mesh.create_unit_square(comm, 7, 6, kind)
    else:
        box = mesh.create_unit_cube(comm, 5, 4, 3, kind)
    x = box.geometry.x
    x[:, 0] = x[:, 0] ** (2 + x[:, 1])
    return box


@pytest.mark.parametrize("cell", ["interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"])
def test_areas_are_integrals_on_graded_meshes_of_any_degree(comm, cell):
    box = graded(comm, cell)
    dim = box.topology.dim
    ball = {1: 2.0, 2: np.pi, 3: 4 * np.pi / 3}[dim] / 2**dim
    for degree, level, sizes in (
        (1, lambda x: x.sum(axis=1), np.array([0.4, 0.9]) ** dim / [1, 2, 6][dim - 1]),
        (2, lambda x: np.sum(x**2, axis=1), ball * np.array([0.4, 0.9]) ** (dim / 2)),
    ):
        space = FieldSpace(fem.functionspace(box, ("Lagrange", degree)))
        x = level(space.owned_nodes())[:, None]
        (areas,) = Areas(space)(np.array([0 * x, x - 0.4, 2 * x - 1.3]))
        assert areas == pytest.approx(np.diff(sizes, prepend=0, append=1), abs=2e-3)
        assert areas.sum() == pytest.approx(1, abs=1e-12)


def test_a_prior_of_layers_has_its_closed_form_between_the_nodes(comm):
    level = ib.MaternPrior(square(comm), std=1.5, length=0.5, mean=lambda x: x[0])
    found = ib.LevelSet(level, [1, 2, 4], thresholds=[-0.2, 0.9]).materials(draws=8)
    points = np.array([[0.31, 0.47], [0.5, 0.5], [0.95, 0.07]])
    table = ib.tabulate(level, points)
    below = ndtr((np.array([-0.2, 0.9]) - table[["mean"]].to_numpy()) / table[["std"]].to_numpy())
    assert found.probabilities(points) == pytest.approx(np.diff(below, prepend=0, append=1), abs=1e-9)
    assert found.names == ("0", "1", "2") and (found.values == [1, 2, 4]).all()


@pytest.mark.split
def test_a_prior_of_named_materials_agrees_with_its_shares_and_its_draws(comm):
    values = {"a": 0.0, "b": ib.Gaussian(3.0, std=0.5), "c": -1.0}
    level = ib.MaternPrior(square(comm, 3), std=2, length=0.3)
    found = ib.LevelSet(level, values, shares={"b": 0.3, "c": 0.1}).materials(draws=600, seed=1)
    assert [ib.evaluate(each, [[1 / 3, 0]])[0] for each in found.probabilities().values()] == pytest.approx(
        [0.6, 0.3, 0.1], abs=1e-6
    )
    points = [[0.45, 0.4], [0.1, 0.8]]
    given, shares = found.probabilities(points), (found.classes(points)[..., None] == range(3)).mean(axis=0)
    assert (np.abs(given - shares) < 3.5 * np.sqrt(given * (1 - given) / 600)).all()
    row = found.table().iloc[1]
    assert [row.value_lower, row.value, row.value_upper] == pytest.approx([2.02, 3, 3.98], abs=0.17)


@pytest.mark.split
def test_the_areas_of_draws_do_not_depend_on_the_ranks(comm):
    ours, serial = (
        named_posterior(square(each, 4)).prior.materials(draws=8) for each in (comm, MPI.COMM_SELF)
    )
    assert ours.areas == pytest.approx(serial.areas, abs=1e-12) and ours.values == pytest.approx(
        serial.values
    )


def test_weighted_draws_give_weighted_shares_in_one_part(comm):
    space = square(comm, 4)
    layers = ib.LevelSet(ib.MaternPrior(space, std=1, length=0.5), [1, 3], thresholds=0.2)
    model = ib.CallableModel(lambda m: m["gain"] * m["k"][:1])
    posterior = ib.Posterior(
        {"gain": ib.Gaussian([1.0], std=1), "k": layers}, model, ib.GaussianNoise([1], std=1)
    )
    cuts, weights = np.linspace(0.1, 0.8, 8), np.array([1, 1, 1, 1, 1, 1, 1, 9.0]) / 16
    x = Block(layers.space, 0.2 + cuts - layers.space.owned_nodes()[:, :1])
    draws = posterior.prior.space.join({"k": layers.physical(x)})
    names = [
        "log_normalizer",
        "log_normalizer_error",
        "expected_misfit",
        "evaluations",
        "failures",
        "divergences",
    ]
    numbers = dict.fromkeys(names, 0) | {"converged": False, "diagnosis": "NOT converged: it is made up"}
    found = Particles(posterior, draws, weights, [], {}, numbers).materials()
    grid = np.array([[[0.15, 0.3], [0.72, 0.9]], [[0.85, 0.5], [-0.5, 0.5]]])
    expected = np.array([[15 / 16, 9 / 16], [0, np.nan]])
    assert found.probabilities(grid)[..., 1] == pytest.approx(expected, nan_ok=True)
    assert found.most_probable(grid).tolist() == [[1, 1], [0, -1]]
    assert found.most_probable(grid, outside="nearest")[1, 1] == 1
    assert found.areas[:, 1] == pytest.approx(cuts, abs=2e-3)
    row = found.table().iloc[1]
    assert [row.area_lower, row.area, row.area_upper] == pytest.approx([0.1, 0.8, 0.8], abs=2e-3)
    assert (found.converged, found.diagnosis) == (False, "NOT converged: it is made up")


def test_a_value_that_is_a_field_is_averaged_over_its_material(comm):
    space = square(comm, 8)
    level = ib.MaternPrior(space, std=1e-3, length=0.5, mean=lambda x: x[0] - 0.56)
    value = ib.MaternPrior(space, std=1e-6, length=0.5, mean=lambda x: x[0])
    table = ib.LevelSet(level, {"left": 7.0, "right": value}).materials(draws=8).table()
    assert table["value"].tolist() == pytest.approx([7, (5 + 6 + 7 + 4) / 8 / 3.5], abs=1e-4)
    assert table["area"].tolist() == pytest.approx([0.56, 0.44], abs=3e-3)


@pytest.mark.parametrize(
    "values", [[0.5, 2.0, 3.0], {"a": 0.0, "b": ib.Gaussian(2.0, std=0.5), "c": -1.0}, None]
)
def test_the_linear_model_has_the_right_derivative(comm, values):
    space = square(comm, 3)
    values = values or {"a": 1.0, "b": ib.Positive(ib.Gaussian(1.0, std=0.5))}
    level_set = ib.LevelSet(
        ib.MaternPrior(space, std=1, length=0.5),
        values,
        **{"thresholds": [0, 1]} if isinstance(values, list) else {},
    )
    model = ib.CallableModel(lambda m: m["gain"] * m["k"][:5])
    prior = {"gain": ib.Positive(ib.Gaussian([0.0], std=0.3)), "k": level_set}
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(np.ones(5), std=1))
    features, prior = Features(posterior), posterior.prior
    x, direction = prior.center + prior.fluctuations(Key(0), range(2)), prior.fluctuations(Key(1), range(2))
    linear = LinearModel.at(
        features, Reduction(np.eye(5), -np.ones(5), np.sum), features(prior.center)[0], NEVER
    )
    linear = LinearModel(
        features, linear.reduction, linear.centre, linear.rows, linear.offset, np.arange(5.0), 2.0
    )
    residuals, pull = linear.residuals(x)
    slopes = pull(residuals).pair_columns(direction)
    remainders = [
        np.abs(
            np.sum(linear.residuals(x + step * direction)[0] ** 2 - residuals**2, axis=0) / 2 - step * slopes
        )
        for step in (1e-3, 1e-4)
    ]
    assert np.log10(remainders[0] / remainders[1]) == pytest.approx([2, 2], abs=0.1)


@pytest.mark.thorough
def test_a_refined_approximation_follows_bayes_theorem_where_its_gaussian_does_not():
    """Three correlated places are read with an unknown offset, and a weight. The exact answer is a sum over 8 cases."""
    covariance, readings = 0.4 + 0.6 * np.eye(3), np.array([1.9, 0.4, 1.2])
    level = ib.Gaussian(np.zeros(3), covariance=covariance)
    prior = {"k": ib.LevelSet(level, [0, 2]), "offset": ib.Gaussian(0.0, std=0.3)}
    model = ib.CallableModel(lambda m: m["k"] + m["offset"])
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise(readings, std=0.5), weight=0.25))
    cases = np.array(list(np.ndindex(2, 2, 2)))
    correlations = [np.outer(signs, signs)[np.triu_indices(3, 1)] * 0.4 for signs in 2 * cases - 1]
    masses = 1 / 8 + np.arcsin(correlations).sum(axis=1) / (4 * np.pi)
    masses *= multivariate_normal(readings, np.eye(3) + 0.3**2).pdf(2 * cases)
    exact = masses @ cases / masses.sum()
    found = result.materials(draws=1200)
    assert found.converged and found.probabilities()["1"] == pytest.approx(exact, abs=0.05)
    assert found.weights @ found.areas[:, 1] == pytest.approx(exact.sum(), abs=0.1)
    own = result.materials(refine=False)
    assert not own.converged and np.abs(own.probabilities()["1"] - exact).max() > 0.1


@pytest.mark.thorough
@pytest.mark.parametrize(("rates", "counts"), [([1, 5], [2, 3, 1, 2]), ([100, 115], [101, 106, 109, 113])])
def test_a_refinement_under_counts_is_right_or_says_that_it_is_not(rates, counts):
    prior = ib.LevelSet(ib.Gaussian(np.zeros(4), std=1), rates)
    posterior = ib.Posterior(prior, ib.CallableModel(lambda m: m), ib.PoissonNoise(counts))
    found = ib.laplace(posterior).materials()
    exact = expit(np.multiply(counts, np.log(rates[1] / rates[0])) - np.diff(rates))
    is_right = np.abs(found.probabilities()["1"] - exact).max() < 0.1
    assert is_right == found.converged == ("likelihood" not in found.diagnosis) == (rates[0] > 10)


@pytest.mark.split
def test_an_approximation_finds_the_materials_and_keeps_its_draws(approximation):
    kept = approximation.material_draws
    found = approximation.materials()
    assert approximation.material_draws is kept and len(found.weights) == 64
    assert found.most_probable([[0.3, 0.3], [0.8, 0.5], [0.2, 0.8]]).tolist() == [0, 1, 2]
    table = found.table()
    truth = np.array([0.36, 0.4, 0.24])
    assert ((table["area_lower"] < truth + 0.03) & (truth - 0.03 < table["area_upper"])).all()
    assert table["value_lower"][2] < 0.3 < table["value_upper"][2] < 0.5
    (row, *_), point = approximation.map.materials().summary()["materials"], approximation.map.materials()
    assert row["area_lower"] is None and row["area"] == pytest.approx(0.36, abs=0.1)
    assert set(point.probabilities(WELLS).ravel()) == {0, 1}


def test_a_gaussian_of_named_materials_is_tabulated_between_the_nodes(approximation):
    prior, points = approximation.posterior.prior, [[0.31, 0.47]]
    std = ib.evaluate(prior.sample(1000, seed=5), points).std()
    assert ib.tabulate(prior, points)["std"][0] == pytest.approx(std, rel=0.25)


def test_mistakes_are_named(approximation):
    found, prior = approximation.materials(), approximation.posterior.prior
    twice = ib.JointPrior({"a": prior, "b": prior})
    for call, message in (
        (prior.field_prior.materials, "with a LevelSet prior"),
        (twice.materials, r"name one of the parts \['a', 'b'\]"),
        (lambda: prior.materials("k"), "leave part out"),
        (lambda: prior.materials(draws=0), "draws"),
        (lambda: prior.materials(seed=-1), "seed"),
        (lambda: found.probabilities(WELLS, outside="clip"), "outside must be"),
        (lambda: found.most_probable([[0.1, np.nan]]), "finite"),
        (lambda: found.probabilities([[0.1], [0.2]]), "1 coordinates"),
        (ib.LevelSet(ib.Gaussian(np.zeros(2), std=1), [0, 1]).materials(draws=8).classes, None),
    ):
        with pytest.raises(ib.InputError, match=message or "no points"):
            call() if message else call([[0.5]])


@pytest.mark.thorough
def test_a_saved_result_shows_its_materials_and_gives_them_back(comm, approximation, folder):
    found, node = approximation.materials(), [[0.5, 0.5]]
    ib.save(folder / "result", approximation)
    summary = json.loads((folder / "result/summary.json").read_text())
    assert summary["materials"] == found.summary()["materials"]
    assert summary["materials_found"]["method"] == "linearized"
    page = (folder / "result/report.html").read_text()
    assert escape("<b>=clay</b>") in page and "<b>" not in page and 'alt="Most probable material' in page
    assert pd.read_csv(folder / "result/materials.csv")["name"][2] == "'=é/1"
    arrays = {each.get("Name") for each in ET.parse(folder / "result/fields_p0_000000.vtu").iter("DataArray")}
    assert "probability of _sand\u00a0$x^\\udce9" in arrays
    assert {"mean", "most_probable", "probability of =é/1", "probability of <b>=clay</b>\\x07"} <= arrays

    again = ib.load(folder / "result", named_posterior(square(comm))).materials()
    assert again.probabilities(WELLS) == pytest.approx(found.probabilities(WELLS), abs=1e-12)
    for stored in (
        ib.load(folder / "result", comm=comm),
        ib.load(folder / "result", named_posterior(square(comm, 4)), transfer=True),
    ):
        assert stored.materials().summary() == found.summary()
        assert stored.materials().probabilities(node) == pytest.approx(found.probabilities(node), abs=1e-9)
    with pytest.raises(ib.InputError, match="its own posterior"):
        stored.materials().classes(node)
    ib.save(folder / "fields", stored, numbers={"materials": "mine"})
    assert json.loads((folder / "fields/summary.json").read_text())["materials"] == "mine"
    assert ib.load(folder / "fields", comm=comm).materials().names == tuple(NAMES)


@pytest.mark.thorough
def test_tables_and_maps_have_the_probabilities_between_the_nodes(approximation, folder):
    import netCDF4

    found = approximation.materials()
    table = ib.tabulate(found, WELLS)
    assert table.iloc[:, 2:5].to_numpy() == pytest.approx(found.probabilities(WELLS))
    assert table["most_probable"].tolist() == found.most_probable(WELLS).tolist()
    ib.export(folder / "map.nc", found, resolution=0.1)
    with netCDF4.Dataset(folder / "map.nc") as dataset:
        grid = np.stack(np.meshgrid(dataset["x"][:], dataset["y"][:]), axis=-1).data
        is_inside = (expected := found.most_probable(grid)) >= 0
        assert is_inside.sum() >= 81 and (dataset["most_probable"][:][is_inside] == expected[is_inside]).all()


@pytest.mark.thorough
@pytest.mark.parametrize("shape", ["interval", "tetrahedron", "array"])
def test_materials_are_drawn_in_any_dimension(comm, shape):
    level = ib.Gaussian(np.linspace(-2, 2, 5), std=1)
    if shape != "array":
        space = fem.functionspace(graded(comm, shape), ("DG", 0) if shape == "interval" else ("Lagrange", 1))
        level = ib.CellPrior(space, std=1) if shape == "interval" else ib.MaternPrior(space, std=1, length=1)
    prior = ib.LevelSet(level, dict(zip(NAMES, [0, 1, 2], strict=True)))
    if (figure := ib.plot(prior.materials(draws=8))) is not None:
        figure.draw_without_rendering()
        titles = [axes.get_title() for axes in figure.axes]
        assert (
            f"{ {'interval': 'Length', 'tetrahedron': 'Volume', 'array': 'Size'}[shape] }: median"
            in "".join(titles)
        )


@pytest.mark.thorough
def test_samplers_give_their_own_draws_or_say_why_not(tmp_path):
    prior = ib.LevelSet(ib.Gaussian(np.zeros(2), std=1), {"a": 0.0, "b": 2.0}, shares={"b": 0.5})
    posterior = ib.Posterior(prior, ib.CallableModel(lambda m: m), ib.GaussianNoise([1.5, 0.2], std=1))
    run = ib.sample(posterior, 40, seed=0, method="pcn", warmup=10)
    assert run.materials().probabilities()["b"] == pytest.approx((run.draws.array > 1).mean(axis=0))
    assert "not be calibrated" in ib.ensemble_smoother(posterior, 30, seed=0).materials().diagnosis
    wide = ib.Posterior(
        ib.LevelSet(prior.field_prior, [0, 2], width=1), posterior.model, posterior.likelihood
    )
    moved = ib.transport(wide, 16, seed=0, searches=0, anneal=False)
    assert moved.materials().probabilities()["1"] == pytest.approx(moved.weights @ (moved.draws.array > 1))
    assert ib.variational(wide, seed=0, searches=0).materials(draws=64).method == "linearized"
    forgetful = ib.sample(posterior, 10, seed=0, method="pcn", warmup=0, keep_every=0)
    with pytest.raises(ib.InputError, match="keep_every"):
        forgetful.materials()
    ib.save(tmp_path, forgetful)


@pytest.mark.thorough
def test_a_refinement_says_when_it_cannot_be_trusted(tmp_path, monkeypatch):
    gain, prior = [1.0], ib.LevelSet(ib.Gaussian(np.zeros(3), std=1), [0, 2], width=0.5)
    model = ib.CallableModel(lambda m: gain[0] * m)
    result = ib.laplace(ib.Posterior(prior, model, ib.GaussianNoise([3.0, -1.0, 3.0], std=0.2)))
    monkeypatch.setattr(chains, "KEPT_BYTES", 3 * 8 * 128)
    found = result.materials(draws=256)
    assert "miss the data" in found.diagnosis and len(found.weights) == 128
    assert "too short" in result.materials(draws=64).diagnosis
    gain[0], result.material_draws = 2.0, None
    with pytest.raises(ib.InputError, match="has changed"):
        result.materials()
    ib.save(tmp_path, result)
    page = (tmp_path / "report.html").read_text()
    assert "are not calibrated" in page and "has changed" in page


@pytest.mark.thorough
def test_save_keeps_the_result_if_its_refinement_is_interrupted_or_too_slow(comm, folder, monkeypatch):
    prior = ib.LevelSet(ib.MaternPrior(space := square(comm, 3), std=1, length=0.7), [0, 2])
    model = ib.DirectModel(parameter=space, observe=ib.Points(WELLS))
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(2.0 * (WELLS[:, 0] > 0.4), std=0.5))
    result = ib.laplace(posterior)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chains._Chains, "step", interrupt)
        ib.save(folder, result)
    loaded = ib.load(folder, posterior)
    assert loaded.eigenvalues == pytest.approx(result.eigenvalues)

    monkeypatch.setattr(refinement, "UNASKED_SECONDS", 0.0)
    monkeypatch.setattr(ib.Posterior, "age", 0.0)
    ib.save(folder, loaded)
    found = json.loads((folder / "summary.json").read_text())["materials_found"]
    assert found["method"] == "gaussian" and "call materials() first" in found["diagnosis"]
    assert loaded.materials(draws=64).method == "linearized"
