site_name: perishable
theme:
  name: material
  font: false
  features: [content.tabs.link, navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.tabbed:
      alternate_style: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, integrations]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - How-to guides:
      - documents.md
      - text.md
      - history.md
      - agents.md
      - refreshing.md
      - production.md
      - moving-over.md
  - Concepts:
      - concepts.md
      - shelf-lives.md
      - attribution.md
      - questions-about-time.md
      - papers.md
      - architecture.md
  - Reference:
      - retrievers.md
      - guard.md
      - stores.md
      - backtest.md
      - inference.md
      - scale.md
      - graph.md
      - temporal-embeddings.md
      - command-line.md
      - limits.md
      - benchmarks.md
      - reference.md
