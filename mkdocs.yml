# The manual as a site. `mkdocs serve` shows it, and `mkdocs build` writes it to build/site.
site_name: specdec
site_description: Train speculative-decoding draft heads for Hugging Face models, and measure them.
site_dir: build/site
use_directory_urls: false  # So that the built pages also open from disk.
strict: true
hooks: [docs/tooling/hooks.py]
exclude_docs: |
  /tooling/
  /ruff.toml
  __pycache__/
not_in_nav: |
  /repository/
  /examples/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

markdown_extensions:
  - tables
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The anchors that git hosts make.
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Start:
      - Home: index.md
      - install.md
      - tutorial.md
      - concepts.md
  - Guides:
      - Train:
          - planning.md
          - fine-tuned.md
          - thinking.md
          - adapting.md
          - starting.md
          - heads.md
          - training.md
      - Measure:
          - evaluation.md
          - drafters.md
      - Deploy:
          - publishing.md
          - serving.md
      - Scale up:
          - hardware.md
          - scaling.md
          - large-targets.md
      - Go further:
          - images.md
          - extending.md
  - Engines:
      - engines/vllm.md
      - engines/sglang.md
      - engines/trtllm.md
      - engines/llama-cpp.md
      - engines/local-runners.md
      - engines/transformers.md
  - Reference:
      - commands.md
      - python.md
      - recipes.md
      - requests.md
      - prompts.md
      - targets.md
      - families.md
      - report.md
      - formats.md
      - limits.md
  - Results:
      - benchmarks.md
      - training-benchmarks.md
      - reference.md
  - Development:
      - architecture.md
      - kernels.md
      - null-gpu.md
      - Contributing: repository/CONTRIBUTING.md
      - Changelog: repository/CHANGELOG.md
