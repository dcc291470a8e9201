"""VTK's unstructured grids, through meshio."""

import io
import re
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

from ...errors import InputError
from .content import Block, MeshFile, labels_among, require_few, shape_named

_TYPES = {"2": "poly-vertex", "4": "poly-line", "6": "triangle strip", "11": "voxel"}
"""Those of VTK's linear cells that meshio skips."""


def read_vtu(file: Path) -> MeshFile:
    import meshio

    content = file.read_bytes()
    counts = [int(count) for count in re.findall(rb"<Piece\s[^>]*NumberOfCells=[\"']\s*(\d+)", content)]
    if b"</VTKFile>" not in content[-4096:] or not counts:
        raise InputError("the file is truncated, or is not an unstructured grid of VTK")
    if len(counts) > 1:
        raise InputError(f"the grid is in {len(counts)} pieces; merge them, as with ParaView's Clean to Grid")
    require_few(counts[0], "cells")
    packing = re.search(rb"<VTKFile[^>]*\scompressor=[\"'](\w{1,40})", content)
    if packing and packing[1] not in (b"vtkZLibDataCompressor", b"vtkLZMADataCompressor"):
        raise InputError(
            f"{packing[1].decode()} is not supported; save with the compressor ZLib, LZMA or none"
        )
    # meshio refuses version 2, which differs in the order of higher nodes. That order is not relied on.
    with tempfile.NamedTemporaryFile() as copy, redirect_stderr(io.StringIO()) as remarks:
        copy.write(re.sub(rb"(<VTKFile[^>]*\sversion=[\"'])2\.\d", rb"\g<1>1.0", content, count=1))
        copy.flush()
        try:
            grid = meshio.vtu.read(copy.name)
        except KeyError as error:
            if error.args == ("pixel",):
                raise _unsupported("pixel") from None
            raise
    if skipped := re.search(r"\(type\s+(\d+)\)", remarks.getvalue()):  # meshio only prints this
        raise _unsupported(_TYPES.get(skipped[1], skipped[1]))
    elements = [Block(shape_named(cells.type), cells.data.astype(np.int64)) for cells in grid.cells]
    if missing := counts[0] - sum(len(block.nodes) for block in elements):
        raise InputError(f"{missing} cells have a type that is not supported")
    arrays = {name: np.concatenate(pieces) for name, pieces in grid.cell_data.items()}
    return MeshFile(grid.points, elements, labels_among(elements, arrays))


def _unsupported(kind: str) -> InputError:
    return InputError(
        f"cells of the VTK type {kind} are not supported; convert them, as with ParaView's Tetrahedralize"
    )
