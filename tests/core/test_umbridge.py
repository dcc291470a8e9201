"""The UM-Bridge client against the package's server, and the server against the package's client."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import bridge_servers
import numpy as np
import pytest
import requests
import umbridge
from bridge_servers import f, hessians, jacobian
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.core.models.external import bridge_client
from infdim_bayes.extend import Block, check_model

PRIOR = {"a": ib.Gaussian([0.0, 0.0], 1.0), "b": ib.Positive(ib.Gaussian(0.0, 0.25))}
NOISE = ib.GaussianNoise(f(np.array([0.5, -1.0, 1.5])), std=0.05)


@contextmanager
def server(name, ranks=1):
    words = ["mpirun", "-n", str(ranks)] * (ranks > 1) + [sys.executable, bridge_servers.__file__, name]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def url(comm):
    with server("serve_with_umbridge") if comm.rank == 0 else nullcontext() as address:
        yield comm.bcast(address)
        comm.barrier()


def test_check_model_passes_on_the_client(comm, url):
    check = check_model(ib.UMBridgeModel(url, "gjh", comm=comm), ib.Gaussian(np.ones(3), 0.1))
    assert check.gradient_order == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("name", ["none", "g", "j", "gj", "gjh"])
def test_the_client_has_the_servers_derivatives(comm, url, name):
    model = ib.UMBridgeModel(url, name, workers=3, comm=comm)
    forward = ib.Posterior(PRIOR, model, NOISE).forward
    x, weights = np.array([0.3, -0.2, 0.4]), np.array([1.0, -2.0, 0.5, 3.0])
    m, slopes = np.append(x[:2], np.exp(x[2])), np.array([1, 1, np.exp(x[2])])
    point, units = forward.at(Block(forward.space, x)), Block(forward.space, np.eye(3))
    assert_allclose(point.value, f(m), rtol=1e-14)
    assert_allclose(point.jacobian(units[:1]), jacobian(m)[:, :1], rtol=1e-7)
    assert_allclose(point.transpose(weights[:, None]).array[:, 0], weights @ jacobian(m) * slopes, rtol=1e-7)
    exact = slopes[:, None] * np.tensordot(weights, hessians(m), 1) * slopes
    exact[2, 2] += (weights @ jacobian(m) * slopes)[2]
    found = point.pull_back(weights).hessian(units, np.zeros_like).array
    assert_allclose(found, exact, atol=1e-13 if "h" in name else 1e-4)
    assert (model.counts.evaluations == 2) == (name != "none")


@pytest.mark.thorough
def test_inference_on_a_served_model_is_that_on_the_function(comm, url):
    served = ib.Posterior(PRIOR, ib.UMBridgeModel(url, "gjh", comm=ib.groups(comm.size, comm)), NOISE)
    ib.check_derivatives(served)
    local = ib.Posterior(PRIOR, ib.CallableModel(lambda m: f(np.append(m["a"], m["b"]))), NOISE)
    result, exact = ib.laplace(served), ib.laplace(local)
    for name in PRIOR:
        assert_allclose(result.mean[name], exact.mean[name], rtol=1e-4)
        assert_allclose(result.std()[name], exact.std()[name], rtol=1e-4)


def test_the_client_counts_failures_and_names_mistakes(comm, url):
    model = ib.UMBridgeModel(url + "/", "none", config={"scale": 2}, comm=comm)
    for bad in (13, 14):
        with pytest.raises(ib.SolveError, match="failed"):
            model([0, 0, bad])
    assert model.failures == 2
    assert_allclose(model([1, 2, 3]), 2 * f(np.array([1, 2, 3])))
    with pytest.raises(ib.InputError, match=r"sizes \[2, 1\], but the parameter has \[1, 2\]"):
        model({"b": 1.0, "a": [1, 2]})
    with pytest.raises(ib.InputError, match=r"one of \['none', 'g'"):
        ib.UMBridgeModel(url, comm=comm)
    slow = ib.UMBridgeModel(url, "none", config={"wait": 1}, comm=comm)
    slow.timeout = 0.1
    with pytest.raises(ib.SolveError, match=r"no answer in 0\.1 s"):
        slow([0, 0, 0])


@pytest.mark.thorough
def test_a_server_that_is_gone_stops_the_run(monkeypatch):
    monkeypatch.setattr(bridge_client, "RESTART", 0.3)
    with server("serve_with_umbridge") as address:
        model = ib.UMBridgeModel(address, "none")
    with socket.socket() as held:  # so that nothing else takes the port
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", int(address.rpartition(":")[2])))
        with pytest.raises(ib.InputError, match="no longer answers"):
            model([0, 0, 0])
        with pytest.raises(ib.InputError, match="no UM-Bridge server answers"):
            ib.UMBridgeModel(address)


@pytest.mark.thorough
def test_the_server_gives_derivatives_by_part_and_survives_bad_calls():
    with server("serve_parts") as address:
        assert address.startswith("http://127.0.0.1:")
        assert umbridge.supported_models(address) == ["sines"]
        client, m, sens = (
            umbridge.HTTPModel(address, "sines"),
            np.array([0.3, -1.0, 2.0]),
            [1.0, 0.0, -2.0, 3.0],
        )
        assert (client.get_input_sizes(), client.get_output_sizes()) == ([2, 1], [4])
        for bad, message in [
            ([[1, 2]], "sizes"),
            ([[1, "2"], [3]], "2 finite"),
            ([[0, 0], [13]], "not finite"),
        ]:
            with pytest.raises(Exception, match=message):
                client(bad)
        with pytest.raises(Exception, match="inWrt must be"):
            client.gradient(0, 2, [[0, 0], [0]], sens)
        assert requests.post(f"{address}/Evaluate", data="{", timeout=60).status_code == 400
        inputs = [m[:2].tolist(), m[2:].tolist()]
        assert_allclose(client(inputs), [f(m)], rtol=1e-15)
        assert_allclose(client.gradient(0, 0, inputs, sens), (sens @ jacobian(m))[:2], rtol=1e-7)
        assert_allclose(client.apply_jacobian(0, 1, inputs, [2.0]), 2 * jacobian(m)[:, 2], rtol=1e-7)
        mixed = np.tensordot(sens, hessians(m), 1)[:2, 2]
        assert_allclose(client.apply_hessian(0, 0, 1, inputs, sens, [1.0]), mixed, atol=1e-4)


@pytest.mark.mpirun
@pytest.mark.thorough
def test_two_ranks_serve_a_field_in_physical_units():
    rows = np.array([[1, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0], [0, 0, 0, 0, 1]])
    m, sens, vec = np.arange(1.0, 6), np.array([1.0, -2, 3]), np.linspace(-1, 2, 5)
    with server("serve_a_field", ranks=2) as address:
        client, inputs = umbridge.HTTPModel(address, "forward"), [m.tolist()]
        with pytest.raises(Exception, match="outside the range"):
            client([(-m).tolist()])
        assert_allclose(client(inputs)[0], (rows @ m) ** 2)
        assert_allclose(
            client.gradient(0, 0, inputs, sens.tolist()), 2 * (sens * (rows @ m)) @ rows, atol=1e-6
        )
        assert_allclose(
            client.apply_jacobian(0, 0, inputs, vec.tolist()), 2 * (rows @ m) * (rows @ vec), atol=1e-6
        )
        second = client.apply_hessian(0, 0, 0, inputs, sens.tolist(), vec.tolist())
        assert_allclose(second, 2 * (sens * (rows @ vec)) @ rows, atol=1e-4)


def test_what_cannot_be_served():
    with pytest.raises(ib.InputError, match="give the prior too"):
        ib.serve(ib.CallableModel(f), port=0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ib.InputError, match="cannot listen"):
        ib.serve(ib.CallableModel(f), ib.Gaussian(np.zeros(3), 1.0), port=taken.getsockname()[1])
