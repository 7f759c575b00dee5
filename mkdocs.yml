# `make docs` copies the pages into build/pages, where their links lead to the same files as here.
site_name: recpod
docs_dir: build/pages
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - docs/concepts.md
  - Guides:
      - docs/guides/shop.md
      - docs/guides/goals.md
      - docs/guides/nightly.md
      - docs/guides/scale.md
      - docs/guides/migrate.md
      - docs/guides/own-model.md
      - examples/README.md
  - Data:
      - docs/data.md
      - docs/files.md
      - docs/features.md
      - docs/large.md
  - Training:
      - docs/training.md
      - docs/next-days.md
      - docs/models.md
      - docs/goals.md
      - docs/two-stages.md
      - docs/tuning.md
      - docs/daily.md
  - Serving:
      - docs/serving.md
      - docs/rules.md
      - docs/live.md
      - docs/exports.md
      - docs/operating.md
      - docs/store.md
      - docs/hps.md
  - More machines:
      - docs/pod.md
      - docs/sharding.md
      - docs/accelerators.md
      - docs/tpu-vm.md
      - docs/ray.md
      - docs/docker.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/python.md
      - docs/reference/routes.md
      - docs/formats.md
  - The project:
      - docs/benchmarks.md
      - docs/code.md
      - CHANGELOG.md
