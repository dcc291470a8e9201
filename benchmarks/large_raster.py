"""The memory and the time to read a raster of 20,000 by 20,000 onto a mesh, which covers a window of it or all.

The values, 1.6 GB of them, are a plane. Each case runs in a process of its own, whose peak includes the imports.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from clock import Clock, print_table, run_job

SIDE, ROWS = 20_000, 500
"""The cells are 1 m wide. The files are written so many rows at a time."""
MESHES = {"a window of 2,000 by 2,000": (9_000.0, 11_000.0), "all of it": (0.5, SIDE - 0.5)}


def rows_from(first: int) -> np.ndarray:
    """The plane x + 2 y, which single precision holds exactly."""
    x, y = np.arange(SIDE, dtype="f4") + 0.5, SIDE - np.arange(first, first + ROWS, dtype="f4") - 0.5
    return x + 2 * y[:, None]


def write(folder: Path) -> None:
    import netCDF4
    import rasterio

    shape = {"width": SIDE, "height": SIDE, "count": 1, "dtype": "float32", "crs": "EPSG:32632"}
    options = shape | {
        "transform": rasterio.Affine(1, 0, 0, 0, -1, SIDE),
        "compress": "zstd",
        "zstd_level": 1,
    }
    with (
        rasterio.open(folder / "tiles.tif", "w", tiled=True, predictor=2, **options) as tiles,
        rasterio.open(folder / "strips.tif", "w", predictor=2, **options) as strips,
        netCDF4.Dataset(folder / "chunks.nc", "w") as chunks,
    ):
        for name, coordinates in {"x": np.arange(SIDE) + 0.5, "y": np.arange(SIDE)[::-1] + 0.5}.items():
            chunks.createDimension(name, SIDE)
            chunks.createVariable(name, "f8", name)[:] = coordinates
        top = chunks.createVariable("top", "f4", ("y", "x"), "zlib", complevel=1, chunksizes=(ROWS, ROWS))
        for first in range(0, SIDE, ROWS):
            top[first : first + ROWS] = values = rows_from(first)
            for file in (tiles, strips):
                file.write(values, 1, window=rasterio.windows.Window(0, first, SIDE, ROWS))


def read(path: str, low: float, high: float) -> None:
    from dolfinx import fem, mesh
    from mpi4py import MPI

    import infdim_bayes as ib

    square = mesh.create_rectangle(MPI.COMM_SELF, [[low, low], [high, high]], [256, 256])
    space = fem.functionspace(ib.set_crs(square, "EPSG:32632"), ("Lagrange", 1))
    before, began = Clock.megabytes(), time.process_time()
    field = ib.from_grid(space, path)
    seconds, (x, y, _) = time.process_time() - began, space.tabulate_dof_coordinates().T
    Clock().report(before=before, cpu=seconds, error=np.abs(field.x.array - x - 2 * y).max())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run_job([sys.executable], "large_raster.py", folder)
        for title, ends in MESHES.items():
            columns = {}
            for path in sorted(Path(folder).iterdir()):
                job = run_job([sys.executable], "large_raster.py", path, *ends)
                columns[path.name] = {
                    "peak before reading, MB": f"{job['before']:.0f}",
                    "peak, MB": f"{job['megabytes']:.0f}",
                    "CPU seconds": f"{job['cpu']:.1f}",
                    "largest error": f"{job['error']:.0e}",
                }
            print_table(f"66,049 nodes on {title}", columns)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder]:
            write(Path(folder))
            Clock().report()
        case [path, low, high]:
            read(path, float(low), float(high))
        case _:
            main()
