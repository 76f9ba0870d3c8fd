site_name: jointfit
use_directory_urls: false # so that the site also opens from a disk
theme:
  name: readthedocs
  highlightjs: false # it would come from another host
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true
plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
nav:
  - index.md
  - tutorial.md
  - tumour-growth.md
  - Guide:
      - data.md
      - guards.md
      - files.md
      - adam.md
      - model.md
      - nonlinear.md
      - associations.md
      - censoring.md
      - histories.md
      - centres.md
      - sampling.md
      - results.md
      - checks.md
      - prediction.md
      - simulation.md
      - scale.md
      - from-r.md
  - Reference:
      - api.md
      - commands.md
  - Evidence:
      - calibration.md
      - shortcuts.md
      - performance.md
  - Project:
      - Changelog: changelog.md
      - Contributing: contributing.md
