"""The coordinate system of a mesh, and places that are converted to it."""

import numpy as np
import pyproj
import pytest
from dolfinx import mesh
from numpy.testing import assert_allclose

import infdim_bayes as ib
from infdim_bayes.fem.geometry.crs import convert_places, crs_of


def test_longitude_comes_first_and_heights_are_kept(comm):
    square = ib.set_crs(mesh.create_unit_square(comm, 3, 3), "EPSG:3857")
    longitude, latitude, height = (places := np.array([[9.0, 48.5, 310.0], [-70.0, -33.0, 5.0]])).T
    mercator = 6378137 * np.array([np.radians(longitude), np.arctanh(np.sin(np.radians(latitude)))])
    for target in (3857, square, ib.periodic(square, [1, 0])):
        assert_allclose(convert_places(places, "EPSG:4326", target).T, [*mercator, height])
    assert crs_of(square).to_epsg() == 3857


def test_what_cannot_be_converted_is_named(comm):
    places, square = np.array([[9.0, 48.0], [35.0, 139.0]]), mesh.create_unit_square(comm, 1, 2)
    for source, target, cause in [
        (4326, 32632, r"y = 139 in row 1 .* x must be the easting or the longitude"),
        (4326, None, "give both systems"),
        (4326, square, "to_crs is a mesh that has no coordinate system"),
        ("EPSG:99", 32632, "crs is not a known coordinate system"),
        (4326, 4978, "must be the system of a map"),
    ]:
        with pytest.raises(ib.InputError, match=cause):
            convert_places(places, source, target)


def test_no_datum_grid_is_downloaded(monkeypatch):
    """PROJ's switch is replaced by a list of its settings, so the network is never really allowed."""
    pyproj.network.set_network_enabled(False)
    settings, transform = [True], pyproj.Transformer.transform
    monkeypatch.setattr(pyproj.network, "is_network_enabled", lambda: settings[-1])
    monkeypatch.setattr(pyproj.network, "set_network_enabled", settings.append)

    def spy(*arguments):
        assert settings == [True, False]
        return transform(*arguments)

    monkeypatch.setattr(pyproj.Transformer, "transform", spy)
    # The worked example of the Ordnance Survey's projection, whose datum is shifted by about 130 m there.
    place = convert_places(np.array([[651409.903, 313177.270]]), 27700, 4326)
    assert_allclose(place, [[1.71605, 52.65798]], atol=1e-4)
    assert settings == [True, False, True]
