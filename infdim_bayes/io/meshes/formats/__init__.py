"""From a mesh file, and the files of tags that go with it, to a `MeshFile`.

VTK reads VTU. meshio's readers of the other formats lose what users need: overlapping groups of Gmsh, all but one
grid of XDMF, the facet tags of DOLFIN, the blocks and side sets of Exodus, and the surfaces of Abaqus.
"""

from collections.abc import Callable
from pathlib import Path

from mpi4py import MPI

from infdim_bayes.errors import InputError
from infdim_bayes.io.files import FilePath, expanded, parsing, reading
from infdim_bayes.io.meshes.formats.abaqus.read import read_abaqus
from infdim_bayes.io.meshes.formats.dolfin import read_dolfin, read_dolfin_tags
from infdim_bayes.io.meshes.formats.exodus import read_exodus
from infdim_bayes.io.meshes.formats.gmsh import read_msh
from infdim_bayes.io.meshes.formats.vtu import read_vtu
from infdim_bayes.io.meshes.formats.xdmf import read_xdmf, slab_sources
from infdim_bayes.io.meshes.mesh_file import MAX_BYTES, MeshFile
from infdim_bayes.runtime.collectives import all_ranks

READERS: dict[str, tuple[Callable[[Path], MeshFile], tuple[str, ...]]] = {
    "Gmsh": (read_msh, (".msh", ".msh2", ".msh4")),
    "XDMF": (read_xdmf, (".xdmf", ".xmf")),
    "DOLFIN XML": (read_dolfin, (".xml", ".xml.gz")),
    "VTU": (read_vtu, (".vtu",)),
    "Exodus": (read_exodus, (".exo", ".e", ".ex2", ".g", ".gen")),
    "Abaqus": (read_abaqus, (".inp",)),
}
COMPANIONS = {
    "cell": ("_subdomains", "_physical_region", "_cell_tags"),
    "facet": ("_boundaries", "_facet_region", "_facet_tags", "_facets"),
}
"""What the usual converters add to a mesh's name for its files of tags."""
MAX_OUTLINE_BYTES = 2**24
"""An XDMF file that is larger than this holds its own arrays. The size is by judgement, for a long series in time."""


def read_mesh_file(file: Path, comm: MPI.Comm = MPI.COMM_SELF) -> MeshFile:
    """Read a file with the reader that its ending names. Several ranks read only what `have_slabs` has passed."""
    kind, _ = _format(file)
    with parsing(kind):
        return read_xdmf(file, None, comm) if kind == "XDMF" else READERS[kind][0](file)


def have_slabs(comm: MPI.Comm, path: FilePath, tags: dict[str, FilePath | None]) -> bool:
    """Return whether all ranks see the same mesh and files of tags, and can each read their own slabs. Collective.

    Args:
        comm: The ranks.
        path: The mesh's file.
        tags: For "cell" and "facet", the file that the user gave, if any.
    """

    def sources() -> list[tuple[Path, str]] | None:
        try:
            with parsing("XDMF"):
                mesh, found = expanded(path), []
                others = [
                    companion(mesh, entity) if given is None else given for entity, given in tags.items()
                ]
                for index, name in enumerate([mesh, *(each for each in others if each is not None)]):
                    with reading(name, MAX_OUTLINE_BYTES) as file:
                        own = _format(file)[0] == "XDMF" and slab_sources(file, has_tags_alone=index > 0)
                    if not own:
                        return None
                    found += [(file, file.read_text("latin-1")), *own]
                return [(file.absolute(), content) for file, content in found]
        except (
            InputError,
            PermissionError,
        ):  # rank 0 goes on to read the files alone, and reports what is wrong
            return None

    first = comm.bcast(sources() if comm.rank == 0 and comm.size > 1 else None)
    return first is not None and all_ranks(comm, sources() == first)


def companion(file: Path, entity: str) -> Path | None:
    """Return the file of the tags of "cell" or "facet" that lies beside an XDMF or DOLFIN mesh, if there is one."""
    kind, suffix = _format(file)
    stem, endings = file.name[: -len(suffix)], READERS[kind][1] if kind in ("XDMF", "DOLFIN XML") else ()
    paths = (file.with_name(stem + name + ending) for name in COMPANIONS[entity] for ending in endings)
    return next((path for path in paths if path.is_file()), None)


def add_tags(content: MeshFile, path: FilePath, dim: int) -> None:
    """Replace the tags of one dimension by those in another file."""
    with reading(path, MAX_BYTES) as file:
        if (kind := _format(file)[0]) == "DOLFIN XML":
            with parsing(kind):
                tag_arrays, names = {file.name: read_dolfin_tags(file, content)}, {}
        else:
            with parsing(kind):
                other = read_xdmf(file, content, content.comm) if kind == "XDMF" else read_mesh_file(file)
            tag_arrays, names = content.tag_arrays_from(other), other.names
        fresh = {name: [block for block in blocks if block.dim == dim] for name, blocks in tag_arrays.items()}
        if not any(fresh.values()):
            raise InputError(f"there are no tags of dimension {dim}")
        is_known = ((block.corners >= 0).all(axis=1).any() for blocks in fresh.values() for block in blocks)
        if all_ranks(content.comm, not any(is_known)):
            raise InputError("these tags are for another mesh")
    content.tag_arrays = {
        name: [block for block in content.tag_arrays.get(name, []) if block.dim != dim] + fresh.get(name, [])
        for name in content.tag_arrays | fresh
    }
    content.names |= {group: name for group, name in names.items() if group[0] == dim}


def _format(file: Path) -> tuple[str, str]:
    """Return the name of a file's format, and the ending that shows it."""
    for kind, (_, suffixes) in READERS.items():
        if suffix := next((each for each in suffixes if file.name.lower().endswith(each)), None):
            return kind, suffix
    known = ", ".join(f"{kind} ({suffixes[0]})" for kind, (_, suffixes) in READERS.items())
    advice = {".h5": "pass its .xdmf file", ".geo": "mesh it first, with: gmsh -3 script.geo"}
    raise InputError(
        f"this format is not supported; {advice.get(file.suffix.lower(), f'the formats are {known}')}"
    )
