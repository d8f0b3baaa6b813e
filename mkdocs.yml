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
  - Tutorial:
      - docs/quickstart.md
      - docs/operator-tutorial.md
  - Caching:
      - docs/install.md
      - docs/rollout.md
      - docs/run.md
      - docs/official-client.md
      - docs/caching.md
      - docs/informers.md
      - docs/shared-clients.md
      - docs/kopf.md
  - Running in a cluster:
      - docs/configuration.md
      - docs/rbac.md
      - docs/discovery.md
      - docs/throttling.md
      - docs/write-budgets.md
      - docs/load-quota.md
      - docs/metrics.md
  - Operators and tools:
      - docs/controllers.md
      - docs/custom-resources.md
      - docs/leader-election.md
      - docs/fleet.md
      - docs/command.md
      - docs/drain.md
  - Testing:
      - docs/testing.md
      - docs/fake-apiserver.md
  - Reference:
      - docs/guarantees.md
      - docs/differences.md
      - docs/performance.md
      - docs/alternatives.md
      - docs/reference.md
      - examples/README.md
      - CHANGELOG.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
