site_name: pxmap
strict: true  # a warning, such as that of a broken link, fails the build
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - concepts.md
  - Guides:
      - training.md
      - finetuning.md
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
  name: material
  font: false  # the site fetches nothing
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - offline  # so that site/index.html opens, with its search, from the disk
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/extension.py]
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
