site_name: masklike
use_directory_urls: false # The built site also opens from disk.
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, src]

nav:
  - Quick start: README.md
  - Task guides: [recipes.md, library.md, runs.md, app.md, editor.md, video.md, volumes.md, rasters.md, integrations.md, evaluation.md]
  - Reference: [commands.md, api.md, inputs.md, exports.md, models.md, architecture.md, CONTRIBUTING.md, CHANGELOG.md]
  - Methods: [method.md, tracking-method.md, published-methods.md, accuracy.md, speed.md]

theme:
  name: mkdocs
  highlightjs: false # It would load from a CDN.

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
