# Zensical reads this file. `python docs/site_pages.py` writes its pages first.
site_name: ocl_jax
site_description: Continual learning with unlabeled, open-world images, in JAX.
strict: true
use_directory_urls: false # So that the pages also open from a folder.
docs_dir: build/pages
extra_css: [site.css]

theme:
  font: false # Otherwise each page would fetch its fonts from Google.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            members_order: source
            separate_signature: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - glossary.md
  - Results:
      - results.md
      - results_openacl.md
      - results_cil_qud.md
      - results_other.md
  - Classifying your own images:
      - own_images.md
      - model_folder.md
  - Running experiments:
      - configs.md
      - runs.md
      - sweeps.md
      - data.md
      - scenarios.md
      - benchmarks.md
      - robustness.md
  - Methods:
      - openacl.md
      - openacl_plus.md
      - openacl_free.md
      - baselines.md
      - cil_qud.md
      - cil_qud_plus.md
  - Programming:
      - extending.md
      - library.md
      - architecture.md
      - Contributing: contributing.md
  - Hardware:
      - performance.md
      - devices.md
      - launch.md
      - accelerators.md
  - Reference:
      - fields.md
      - api.md
      - compile_check.md
