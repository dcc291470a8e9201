"""Writes this folder's meshes with DOLFIN 2019. Facets at x = 0 have the tag 5, and cells above y = 0.5 have 2."""

import dolfin

for name, mesh in (("square", dolfin.UnitSquareMesh(2, 2)), ("cube", dolfin.UnitCubeMesh(1, 2, 1))):
    dim = mesh.topology().dim()
    facets = dolfin.MeshFunction("size_t", mesh, dim - 1, 0)
    cells = dolfin.MeshFunction("size_t", mesh, dim, 1)
    dolfin.AutoSubDomain(lambda x: x[0] < 1e-9).mark(facets, 5)
    dolfin.AutoSubDomain(lambda x: x[1] > 0.49).mark(cells, 2)
    dolfin.File(f"{name}.xml.gz") << mesh
    dolfin.File(f"{name}_physical_region.xml.gz") << cells
    with open(f"{name}_facet_region.xml", "w") as file:  # as dolfin-convert writes it
        rows = "".join(f'<entity index="{i}" value="{tag}"/>\n' for i, tag in enumerate(facets.array()))
        head = f'<mesh_function type="uint" dim="{dim - 1}" size="{facets.size()}">'
        file.write(f"<dolfin>{head}\n{rows}</mesh_function></dolfin>\n")
    dolfin.File(f"{name}_values.xml.gz") << facets
    with dolfin.XDMFFile(f"{name}.xdmf") as file:
        for each in (mesh, cells, facets):
            file.write(each, dolfin.XDMFFile.Encoding.ASCII)
