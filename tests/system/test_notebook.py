"""The tutorial as a notebook, and how results show in one."""

import runpy
from html.parser import HTMLParser

import nbformat
import numpy as np
import pytest
import scipy.stats
from launch import ROOT, code
from nbclient import NotebookClient

import infdim_bayes as ib

NOTEBOOK = ROOT / "docs" / "tutorial.ipynb"


def test_the_notebook_is_the_page():
    notebook_of = runpy.run_path(ROOT / "docs" / "notebook.py")["notebook_of"]
    expected = notebook_of(NOTEBOOK.with_suffix(".md").read_text())
    assert nbformat.read(NOTEBOOK, 4) == expected, "run: ./run python docs/notebook.py"


@pytest.mark.thorough
def test_the_notebook_runs_and_shows_tables_figures_and_bars(tmp_path, monkeypatch):
    monkeypatch.delenv("INFDIM_BAYES_PROGRESS")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.source = code(f"```python\n{cell.source}\n```")  # with fewer draws, as for the pages
    NotebookClient(notebook, startup_timeout=200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    table, figure = (output.data for output in outputs if output.output_type == "execute_result")
    assert "effective_dimension" in Page(table["text/html"]).texts
    assert len(figure["image/png"]) > 20_000
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert any("|█" in output.get("text", "") for output in outputs)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_results_show_their_text_as_text_and_solve_nothing():
    name, calls = "<b>A & $B$</b>", []

    def model(m):
        calls.append(m)
        return np.full(8, m)

    def build(std):
        return ib.Posterior(
            ib.Gaussian(0.0, std=std), ib.CallableModel(model), ib.GaussianNoise(np.ones(8), std=1)
        )

    posterior = build(1.0)
    fit = ib.laplace(posterior)
    check, assessment = ib.check_fit(fit), ib.assess(fit, posterior, seed=0, draws=20)
    check.suspect_names.append(name)
    results = [
        fit,
        fit.map,
        check,
        assessment,
        ib.weight_path(posterior, [1.0]),
        ib.learn(build, {"std": 1.0}),
    ]
    calls.clear()
    pages = [Page(result._repr_html_()) for result in results]
    assert not calls
    for result, page in zip(results, pages, strict=True):
        assert "".join("".join(page.texts).split()) == "".join(repr(result).split())
        assert "b" not in page.tags
    assert f"[{name}]" in pages[2].texts and assessment.verdict in pages[3].texts


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        (ib.GaussianNoise([1, "<2", "<3"], std=0.5), "GaussianNoise(3 values, 2 below a limit, std=0.5)"),
        (ib.GaussianNoise([1, 2], covariance=[[1, 1], [1, 4]]), "(2 values, std from 1 to 2, correlated)"),
        (ib.StudentTNoise([1, 2], scale=2), "StudentTNoise(2 values, scale=2, dof=4)"),
        (ib.CustomLikelihood(np.sum, scale=1), "CustomLikelihood(misfit=sum)"),
        (ib.Gaussian([0, 1], std=2), "Gaussian(mean=[0, 1], std=2)"),
        (ib.Independent(scipy.stats.gamma(2)), "Independent(distributions='gamma')"),
    ],
)
def test_priors_and_likelihoods_describe_themselves(shown, text):
    assert repr(shown).endswith(text)
