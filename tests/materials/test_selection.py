"""The choice of the number of materials, among fits whose misfits and materials are prescribed."""

import numpy as np
import pytest

import infdim_bayes as ib

IMAGE = np.repeat([1.0, 2.0, 4.0], 4)


def map_point(values):
    """The fit to IMAGE of a background of 1 and materials of these values."""
    prior = ib.LevelSet(ib.Gaussian(np.zeros(12), std=1), {str(each): each for each in (1.0, *values)})
    model = ib.CallableModel(lambda m: m, jacobian=lambda m: np.eye(12))
    posterior = ib.Posterior(prior, model, ib.GaussianNoise(IMAGE, std=0.01))
    return ib.find_map(posterior, start=IMAGE, stop_after=1, progress=False)


@pytest.mark.parametrize(
    ("misfits", "values", "tried", "chosen"),
    [
        ([10, 5, 4.5], [[2], [2, 4], [2, 3, 4]], [1, 2, 3], 2),
        ([10, 5, 1], [[2], [2, 4], [2, 4, 9]], [1, 2, 3, 2], 2),  # the third is empty
        ([10, 5, 5], [[2], [2, 2.1], [2, 3, 4]], [1, 2, 3, 1], 1),  # the second repeats the first
        ([10, 5, None], [[2], [2, 4], None], [1, 2, 3], 2),
    ],
)
def test_materials_that_gain_little_fail_are_empty_or_repeat_are_left_out(misfits, values, tried, chosen):
    counts = []

    def fit(count, start):
        assert isinstance(start, str) == (count > max(counts, default=0))
        counts.append(count)
        if misfits[count - 1] is None:
            raise ib.SolveError("too dense")
        return map_point(values[count - 1]), misfits[count - 1]

    assert len(ib.choose_materials(fit, "image", most=3).materials().names) == 1 + chosen
    assert counts == tried


def test_bad_arguments():
    for options in ({"most": 0}, {"gain": 1}, {"gain": -0.1}):
        with pytest.raises(ib.InputError, match=next(iter(options))):
            ib.choose_materials(None, None, **options)
