site_name: kcache
site_description: Cache-backed, drop-in Kubernetes clients for Python
strict: true
use_directory_urls: false # So that the site also works from disk.
hooks: [docs/site_layout.py]
watch: [README.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      toc_depth: 3
      # The anchors that GitHub makes, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search

nav:
  - README.md
  - Caching:
      - docs/quickstart.md
      - docs/rollout.md
      - docs/caching.md
      - docs/guarantees.md
      - docs/clients.md
      - docs/informers.md
      - docs/configuration.md
      - docs/load.md
  - Operators and tools:
      - docs/operator-tutorial.md
      - docs/operators.md
      - docs/drain.md
      - docs/fleet.md
      - docs/testing.md
  - Reference:
      - docs/reference.md
      - docs/performance.md
      - examples/README.md
      - CHANGELOG.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
