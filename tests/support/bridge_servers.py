"""Servers for the tests of UM-Bridge. Each listens on a free port of the loopback address, and prints its URL."""

import socket
import sys
import time

import numpy as np

MATRIX = np.array([[1.0, 0.5, -0.3], [0.2, -1.0, 0.4], [0.7, 0.1, 0.9], [-0.4, 0.6, 0.2]])
INPUTS, OUTPUTS = [slice(0, 2), slice(2, 3)], [slice(0, 1), slice(1, 4)]


def f(m):
    return np.sin(MATRIX @ m / 3)


def jacobian(m):
    return np.cos(MATRIX @ m / 3)[:, None] * MATRIX / 3


def hessians(m):
    return -f(m)[:, None, None] * MATRIX[:, :, None] * MATRIX[:, None, :] / 9


def serve_with_umbridge():
    """Serve f with the package's own server. A model's name has the initials of the derivatives that it offers."""
    import umbridge
    from aiohttp import web

    class Sines(umbridge.Model):
        def get_input_sizes(self, config):
            return [2, 1]

        def get_output_sizes(self, config):
            return [1, 3]

        def __call__(self, parameters, config):
            if parameters[1][0] == 13:
                raise RuntimeError("diverged")
            time.sleep(config.get("wait", 0))
            values = f(np.concatenate(parameters)) * (
                np.nan if parameters[1][0] == 14 else config.get("scale", 1)
            )
            return [values[rows].tolist() for rows in OUTPUTS]

        def gradient(self, out, first, parameters, sens, config):
            return (sens @ jacobian(np.concatenate(parameters))[OUTPUTS[out], INPUTS[first]]).tolist()

        def apply_jacobian(self, out, first, parameters, vec, config):
            return (jacobian(np.concatenate(parameters))[OUTPUTS[out], INPUTS[first]] @ vec).tolist()

        def apply_hessian(self, out, first, second, parameters, sens, vec, config):
            block = hessians(np.concatenate(parameters))[OUTPUTS[out], INPUTS[first], INPUTS[second]]
            return (sens @ (block @ vec)).tolist()

        def supports_evaluate(self):
            return True

        def supports_gradient(self):
            return "g" in self.name

        def supports_apply_jacobian(self):
            return "j" in self.name

        def supports_apply_hessian(self):
            return "h" in self.name

    listener, run_app = socket.create_server(("127.0.0.1", 0)), web.run_app
    web.run_app = lambda app, port: run_app(
        app, sock=listener, print=None
    )  # it would listen on all addresses
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    umbridge.serve_models([Sines(name) for name in ("none", "g", "j", "gj", "gjh")], max_workers=4)


def serve_a_field():
    """Serve the squares of a positive field at three points."""
    from dolfinx import fem, mesh
    from mpi4py import MPI

    import infdim_bayes as ib

    space = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 4), ("P", 1))
    readings = ib.DirectModel(parameter=space, observe=ib.Points([[0.0], [0.375], [1.0]]))
    ib.serve(ib.Combined(readings, np.square), ib.Positive(ib.EllipticPrior(space, gamma=1, delta=1)), port=0)


def serve_parts():
    import infdim_bayes as ib

    prior = {"a": ib.Gaussian([0.0, 0.0], 1.0), "b": ib.Gaussian(0.0, 1.0)}
    model = ib.CallableModel(lambda m: f(np.append(m["a"], m["b"])) / (m["b"] != 13))
    ib.serve(model, prior, name="sines", port=0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
