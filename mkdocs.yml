# Zensical builds the manual from this file: `make docs`.
site_name: pxmap
use_directory_urls: false  # so that the pages also open from the disk
exclude_docs: "*.py"

nav:
  - index.md
  - concepts.md
  - Guides:
      - training.md
      - finetuning.md
      - sequences.md
      - mixtures.md
      - preference.md
      - clusters.md
      - macs.md
      - notebooks.md
      - preemption.md
      - slow.md
      - debugging.md
      - migrating.md
      - examples.md
  - Reference:
      - Functions and classes: api.md
      - commands.md
      - transports.md
      - formats.md
      - limits.md
      - support.md
      - performance.md
      - architecture.md

theme:
  font: false  # the site fetches nothing
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/extension.py]
            heading_level: 3
            line_length: 84
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
