site_name: cbns
site_description: Visual question answering that knows when it is wrong
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false  # nothing is fetched from another host
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs

extra_css: [site-support/wide.css]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site-support/structs.py]
            docstring_style: google
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Use:
          - how-to/install.md
          - how-to/train.md
          - how-to/photographs.md
          - how-to/own-data.md
          - how-to/calibrate.md
          - how-to/scaling.md
      - Study:
          - how-to/priors-and-guides.md
          - how-to/checks.md
          - how-to/compare.md
          - how-to/pyro.md
      - Extend:
          - how-to/new-operation.md
          - how-to/new-network.md
          - how-to/new-method.md
          - how-to/other-system.md
  - Explanation:
      - explanation/cbns.md
      - explanation/confidence.md
      - explanation/reading.md
      - explanation/seeing.md
      - explanation/photographs.md
      - explanation/prob-nmn.md
      - explanation/baselines.md
      - explanation/shipped-model.md
  - Reference:
      - reference/commands.md
      - reference/data.md
      - reference/boxes.md
      - reference/programs.md
      - reference/scores.md
      - reference/sites.md
      - reference/runs.md
      - reference/cbns-paper.md
      - Python:
          - Overview: reference/python/index.md
          - reference/python/methods.md
          - reference/python/data.md
          - reference/python/results.md
          - reference/python/priors-and-guides.md
          - reference/python/extending.md
  - Results:
      - Overview: results/index.md
      - The shipped model: results/shipped-model.md
      - Photographs: results/photographs.md
      - CBNS against Prob-NMN: results/study.md
      - The CBNS paper's tables: results/cbns-paper.md
      - The Prob-NMN paper's tables: results/prob-nmn-paper.md
      - The posterior: results/posterior.md
      - Priors and guides: results/priors-and-guides.md
      - Calibration: results/calibration.md
      - A domain of one's own: results/own-data.md
      - results/speed.md
  - Contributing: contributing.md
