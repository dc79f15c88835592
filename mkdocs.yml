# `make docs`. Paths are the repository's: tools/manual.py lays the site out as the repository is.
site_name: uqkernels
site_description: Fused, numerically stable kernels for uncertainty quantification in PyTorch
site_dir: build/site
use_directory_urls: false  # so that it also opens from a folder
strict: true
watch: [README.md, uqkernels]

nav:
  - Overview: README.md
  - Jobs:
      - Classification: docs/classification.md
      - Segmentation: docs/segmentation.md
      - Language models: docs/language_models.md
      - Ensembles: docs/ensembles.md
      - Regression: docs/regression.md
      - Many devices: docs/distributed.md
  - Methods:
      - GEM-FI: docs/gem.md
      - ETN: docs/etn.md
      - GUIDE: docs/guide.md
      - Fisher8: docs/fisher8.md
      - Training: docs/training.md
      - Deployment: docs/deployment.md
  - Reference:
      - API: docs/api.md
      - The ops: docs/ops.md
      - Which score to use: docs/scores.md
      - Metrics and plots: docs/metrics.md
      - With the rest of PyTorch: docs/torch.md
      - Warnings: docs/warnings.md
      - Limits: docs/limits.md
      - Accuracy: docs/accuracy.md
      - Benchmarks: docs/benchmarks.md
      - GPU kernels: docs/gpu.md
      - Installing: docs/install.md
      - Upgrading: docs/upgrading.md
      - Migrating: docs/migrating.md
  - Internals:
      - Contributing: docs/contributing.md
      - Architecture: docs/internals/architecture.md
      - One call: docs/internals/call.md
      - Sharding: docs/internals/sharding.md
      - Decisions: docs/internals/decisions.md
      - CUDA kernels: docs/internals/cuda.md
      - Triton kernels: docs/internals/triton.md
      - Packaging: docs/internals/packaging.md
      - Studies: experiments/README.md
      - Data: docs/data.md

not_in_nav: |
  /examples/
  /experiments/*/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site loads nothing from elsewhere
  icon:
    logo: material/chart-bell-curve
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

extra_css: [docs/style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

hooks: [tools/manual.py]

plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/manual.py:Docstrings]
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^(extra_repr|[gs]et_extra_state)$"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_overloads: false
