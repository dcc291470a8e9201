"""Our side of the benchmark beside Deepwave keeps to its error, and takes the gradient that Deepwave takes."""

import re

import pytest
from launch import python
from numpy.testing import assert_allclose
from our_wave_job import Job
from versus_deepwave import OURS
from wave_cases import CASES, error

DEEPWAVE_SLOPES = [-1.0203, 0.10832, -0.19782]
"""Those of Deepwave 0.1.1 in the case with a surface, with the settings `CONVERGED_DEEPWAVE`."""


@pytest.mark.parametrize("name", ["unbounded", pytest.param("3D", marks=pytest.mark.slow)])
@pytest.mark.parametrize("settings", ["defaults", "tuned"])
def test_the_timed_traces_are_within_one_percent(name, settings):
    traces = Job(CASES[name], **OURS[name][settings]).results()["traces"]
    assert error(traces, CASES[name].exact()) < 0.01


def test_the_gradient_is_deepwaves():
    slopes = Job(CASES["surface"], **OURS["surface"]["tuned"]).results()["slopes"]
    assert_allclose(slopes, DEEPWAVE_SLOPES, rtol=0.01)


@pytest.mark.thorough
def test_the_benchmark_runs_without_its_peer():
    table = python("benchmarks/versus_deepwave.py", "--cases", "surface", "--seconds", 0.01).stdout
    errors = [float(each) for each in re.findall(r"([\d.]+)%", table)]
    assert len(errors) == 2 and all(0.01 < each < 1 for each in errors)
