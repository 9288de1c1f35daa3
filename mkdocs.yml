site_name: kagglekit
site_description: Multi-label audio tagging for Kaggle
use_directory_urls: false  # the built site also opens from the file system

theme:
  name: readthedocs
  highlightjs: false  # Pygments highlights at build time, so the site needs no network

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [kagglekit, README.md, CONTRIBUTING.md, CHANGELOG.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/hooks.py:RecipeDocstring]
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# docs/hooks.py adds index.md, contributing.md, changelog.md and the pages under reference/.
nav:
  - Home: index.md
  - Guide: guide.md
  - How-to:
      - data.md
      - training.md
      - reports.md
      - search.md
      - encoders.md
      - events.md
      - semi-supervised.md
      - scaling.md
      - ensembles.md
      - custom-code.md
      - kaggle.md
      - speed.md
      - papers.md
  - Reference:
      - api.md
      - reference/data.md
      - reference/models.md
      - reference/scores-and-submissions.md
      - reference/analysis.md
      - reference/modules.md
      - recipes.md
      - cli.md
      - format.md
      - figures.md
  - Development:
      - architecture.md
      - contributing.md
      - changelog.md
