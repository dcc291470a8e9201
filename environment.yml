name: infdim_bayes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - petsc=3.25.*=real_*
  - petsc4py
  - mpich
  - mpi4py
  - libblas=*=*openblas  # the solver may otherwise pick BLIS, whose small products are much slower
  - numpy
  - numba
  - scipy
  - pandas
  - openpyxl
  - h5py=*=mpi_mpich_*
  - meshio
  - vtk-base
  - xarray
  - netcdf4
  - jinja2
  - arviz=1
  - python-gmsh
  - matplotlib-base
  - threadpoolctl
  - tqdm
  # Extras
  - rasterio
  - pyproj
  - aiohttp
  - requests
  # Tests, checks and packaging
  - pytest
  - pytest-timeout
  - pytest-xdist
  - hypothesis
  - nbclient
  - ipykernel
  - ruff
  - mypy
  - mkdocs=1
  - mkdocs-material
  - mkdocstrings-python
  - pip
  - setuptools
  - pip:
      - segyio  # conda-forge has no build for NumPy 2
      - umbridge
