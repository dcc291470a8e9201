"""A site in UTM coordinates with a plane on it, and raster files that other packages write."""

import numpy as np
import rasterio
from dolfinx import fem, mesh
from helpers import nodes, whole
from numpy.testing import assert_allclose
from rasterio import Affine

from infdim_bayes.runtime.collectives import on_root

WEST, SOUTH, UTM = 500_000.0, 5_400_000.0, "EPSG:32632"
NORTH_UP = Affine(50, 0, WEST - 100, 0, -50, SOUTH + 700)
"""With 16 rows and 24 columns, this reaches 100 m beyond the site."""
ROTATED = Affine.translation(WEST + 500, SOUTH + 300) @ Affine.rotation(30) @ Affine.scale(60, -80)
ROTATED @= Affine.translation(-12, -8)


def site(comm, element=("Lagrange", 1), cells=(5, 3)):
    """A space on 1000 m by 600 m."""
    corners = np.array([[WEST, SOUTH], [WEST + 1000, SOUTH + 600]])
    return fem.functionspace(mesh.create_rectangle(comm, corners, cells), element)


def plane(x, y):
    return 20 + (x - WEST) / 100 + (y - SOUTH) / 50


def centres(transform, shape=(16, 24)):
    rows, columns = np.indices(shape)
    return transform @ (columns + 0.5, rows + 0.5)


def assert_is_plane(field, atol=1e-8):
    assert_allclose(whole(field), plane(*nodes(field.function_space).T[:2]), rtol=0, atol=atol)


def geotiff(comm, path, values=None, transform=NORTH_UP, then=lambda dataset: None, **profile):
    """Write these bands, or the plane."""
    bands = np.array(plane(*centres(transform)) if values is None else values, ndmin=3)
    count, height, width = bands.shape

    def write():
        with rasterio.open(
            path, "w", "GTiff", width, height, count, dtype=bands.dtype, transform=transform, **profile
        ) as dataset:
            dataset.write(bands)
            then(dataset)

    on_root(comm, write)
    return path
