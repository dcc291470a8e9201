"""Rasters and other grids: reading them onto a mesh, and writing fields as maps."""
