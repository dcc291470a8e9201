"""Writing fields and results as maps: GeoTIFF and NetCDF."""
