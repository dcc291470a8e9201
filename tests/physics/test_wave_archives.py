"""What a release stored for a seismic posterior opens, with the arguments that the refusal names."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import infdim_bayes as ib

STORED = Path(__file__).parents[1] / "stored"


def advised(refusal):
    return eval(
        "dict({})".format(re.search(r"give the model (.*), which was the default", str(refusal.value))[1])
    )


@pytest.mark.thorough
def test_a_stored_result_opens_and_a_stored_checkpoint_goes_on(tmp_path):
    shutil.unpack_archive(STORED / "seismic-1.tar.xz", tmp_path, filter="data")
    script, stored = runpy.run_path(str(STORED / "make_seismic.py")), np.load(tmp_path / "numbers.npz")
    posterior = script["problem"](stored["traces"])[0]
    with pytest.raises(ib.InputError) as of_result:
        ib.load(tmp_path / "result", posterior)
    with pytest.raises(ib.InputError) as of_checkpoint:
        script["search"](posterior, tmp_path / "checkpoint")
    assert advised(of_result) == advised(of_checkpoint)

    posterior, traces = script["problem"](**advised(of_result))
    assert posterior.model.earlier_default is None
    assert_allclose(traces, stored["traces"], atol=1e-11 * np.abs(traces).max())
    result = ib.load(tmp_path / "result", posterior)
    assert_allclose(result.map.point["vs"].x.array, stored["vs"], rtol=1e-12)
    assert_allclose(result.std()["vs"].x.array, stored["std"], rtol=1e-9)
    resumed = script["search"](posterior, tmp_path / "checkpoint")
    assert [each.hessian for each in resumed.history[:4]] == [
        "",
        "lbfgs",
        "lbfgs",
        "lbfgs",
    ]  # the release's steps
    assert len(resumed.history) == 7
    ends = [ib.find_map(posterior, start=each) for each in (resumed, result)]
    assert ends[0].cost == pytest.approx(ends[1].cost, rel=1e-5)
    assert ends[0].cost < resumed.cost <= stored["cost"]
