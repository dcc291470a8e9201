# `./run mkdocs serve` shows the manual as a site, and `./run mkdocs build` writes it to build/site.
site_name: infdim_bayes
site_description: Bayesian inverse problems governed by PDEs, on DOLFINx, PETSc and MPI
site_dir: build/site
use_directory_urls: false  # so that the built site also opens from a disk
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, infdim_bayes]
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - autorefs:
      resolve_closest: true
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read and not imported, so MPI is not started
            docstring_style: google
            filters: ["!^_"]
            inherited_members: true
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - A first problem:
      - Overview: index.md
      - running.md
      - tutorial.md
      - input-files.md
      - tables.md
      - rasters.md
      - steady.md
      - sensors.md
      - priors.md
      - total-variation.md
      - likelihoods.md
      - laplace.md
      - transport.md
      - results.md
      - materials.md
  - More models:
      - transient.md
      - states.md
      - sources.md
      - parameters.md
      - arrays.md
      - simulators.md
      - scattering.md
      - microwave-imaging.md
      - seismic.md
      - seismic-records.md
      - impedance-tomography.md
      - input-rules.md
      - demos.md
      - hippylib.md
  - More inference:
      - assessing.md
      - sampling.md
      - smoother.md
      - weight.md
      - predictions.md
      - learning.md
      - sensor-design.md
      - divergences.md
      - clusters.md
      - restart.md
  - Methods and measurements:
      - mathematics.md
      - scattering-method.md
      - validation.md
      - performance.md
      - reference-problems.md
  - Reference and development:
      - api.md
      - Reference:
          - reference/inputs.md
          - reference/models.md
          - reference/priors.md
          - reference/likelihoods.md
          - reference/inference.md
          - reference/decisions.md
          - reference/results.md
          - reference/scattering.md
          - reference/seismic.md
          - reference/impedance.md
          - reference/extend.md
      - extending.md
      - architecture.md
      - formats.md
      - contributing.md
      - changelog.md
