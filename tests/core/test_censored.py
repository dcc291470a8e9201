"""Arrays with detection limits: what keeps the limits, and that nothing takes one for a measured value."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import infdim_bayes as ib
from infdim_bayes import extend

VALUES = ib.Censored([0.3, "<0.01", 2.0, ">10"])
HIDDEN = np.array([0.3, 0.004, 2.0, 17.0])
"""Readings that the `VALUES` may stand for."""


def test_the_ways_to_state_limits_agree():
    numbers, rows = np.array([0.3, 0.01, 2.0, 10.0]), np.arange(4)
    texts = ["0.3", " < 0.01", "2", "≥10"]
    for same in [
        ib.Censored(numbers, below=rows == 1, above=rows == 3),
        ib.Censored(pd.Series(texts)),
        ib.Censored(np.array(texts)),
        ib.Censored(list(VALUES)),
        ib.Censored(VALUES.tolist()),
    ]:
        assert_array_equal([same.numbers, same.sides], [numbers, [0, -1, 0, 1]])
        assert np.array_equal(same, VALUES) and not np.array_equal(same, numbers)
    assert repr(VALUES) == "Censored([0.3, <0.01, 2, >10])"
    assert [f"{each:.2f}" for each in VALUES] == ["0.30", "<0.01", "2.00", ">10.00"]


KEEPING = [
    lambda v: 1000 * v,
    lambda v: v / -3,
    lambda v: 5 - v,
    lambda v: np.arange(len(v)) + v,
    lambda v: -v,
    lambda v: np.arcsinh(v),
    lambda v: 0.5 ** np.tanh(v / 1e4),
    lambda v: v[::-1].astype(float).flatten(),
    lambda v: v[np.isfinite(v)].copy(),
    lambda v: np.concatenate([[7.0], v, v[:2]]),
    lambda v: np.append(3.0, v),
    lambda v: np.tile(v, 2).reshape(2, -1).ravel(),
    lambda v: np.where(np.arange(len(v)) == 0, 1.0, v),
]


@given(
    st.sampled_from([np.log, np.log10, np.sqrt, lambda v: 1 / v, lambda v: v**-2, lambda v: v]),
    st.lists(st.sampled_from(KEEPING), max_size=3),
)
def test_the_hidden_readings_stay_on_their_sides(first, others):
    values, hidden = first(VALUES), first(HIDDEN)
    for operation in others:
        values, hidden = operation(values), operation(hidden)
    values = ib.Censored(values)
    assert_array_equal(np.sign(hidden - values.numbers), values.sides)


def test_rows_without_limits_are_plain_and_comparisons_answer_where_they_can():
    assert type(VALUES[[0, 2]]) is np.ndarray and VALUES[2] == 2.0
    assert_array_equal(VALUES > 1, HIDDEN > 1)
    assert_array_equal(VALUES < 0.01, HIDDEN < 0.01)
    assert_allclose(np.asarray(VALUES), [0.3, np.nan, 2.0, np.nan])
    changed = VALUES.copy()
    changed[0], changed[1] = "<1", 0.5
    changed *= 2
    assert changed.tolist() == ["<2.0", 1.0, 4.0, ">20.0"] and VALUES[0] == 0.3


class Own(extend.Likelihood):
    def __init__(self, values):
        self.values = np.array(values, float)

    def at(self, prediction):
        errors = prediction - self.values
        return extend.Misfit.independent(errors**2 / 2, gradient=errors, hessian=1.0, fisher=1.0)


def fit(likelihood):
    return ib.find_map(ib.Posterior(ib.Gaussian(np.ones(4), 1.0), ib.CallableModel(np.array), likelihood))


@pytest.mark.parametrize(
    "use",
    [
        lambda v: ib.GaussianNoise(np.asarray(v), std=1),
        lambda v: ib.GaussianNoise(-np.log(1000 * np.array(v)), std=1),
        lambda v: ib.GaussianNoise(np.r_[v, 1.0], std=1),
        lambda v: ib.GaussianNoise(pd.DataFrame({"value": v})["value"], std=1),
        lambda v: ib.GaussianNoise([float(each) for each in v], std=1),
        lambda v: ib.GaussianNoise(v.numbers, std=0.1 * v),
        lambda v: ib.LogNormalNoise(v.numbers, std=0.1 * v),
        lambda v: ib.ComplexNoise(v, std=1),
        lambda v: ib.StudentTNoise(v, scale=1),
        lambda v: ib.PoissonNoise(100 * v),
        lambda v: fit(ib.CustomLikelihood(lambda f: (f - v) ** 2, scale=1)),
        lambda v: fit(ib.CustomLikelihood(lambda f: np.sum(np.exp(f - v)), scale=1)),
        lambda v: fit(ib.CustomLikelihood(lambda f: np.sum((f - np.asarray(v)) ** 2), scale=1)),
        lambda v: fit(Own(v)),
        lambda v: v.astype(int),
        lambda v: v.mean(),
        lambda v: np.nanmax(v),
        lambda v: np.abs(v),
        lambda v: np.maximum(v, 0.01),
        lambda v: np.clip(v, 0.01, 10),
        lambda v: v - v[::-1],
        lambda v: v > 0,
        lambda v: np.ones(4) @ v,
        lambda v: np.add(np.ones(4), v, out=np.ones(4)),
    ],
)
def test_what_would_take_a_limit_for_a_value_names_the_cause(use):
    with pytest.raises(ib.InputError, match="detection limit"):
        use(VALUES)


@pytest.mark.parametrize(
    ("values", "masks", "message"),
    [
        ([1, 2], {"below": [1]}, "True or False"),
        ([1, 2], {"below": [0, 1]}, "True or False"),
        ([1, "<2"], {"above": [False, True]}, "both below and above"),
        (["<LOD"], {}, "'<LOD'"),
    ],
)
def test_bad_limits(values, masks, message):
    with pytest.raises(ib.InputError, match=message):
        ib.Censored(values, **masks)
