site_name: batchenv
site_description: Make your reinforcement-learning program faster, with the same results
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [scripts/site_hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["scripts/site_hooks.py:FenceExamples"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            # Several arguments may share one description.
            docstring_options: { warnings: false }

nav:
  - Home: index.md
  - Speed up your program:
      - Stable-Baselines3 and RL Zoo: from-sb3.md
      - CleanRL and Gymnasium: from-gymnasium.md
      - JAX: jax.md
      - Which env gets what: which-env.md
      - Twins: accelerated.md
      - Performance: performance.md
  - The interface:
      - Tutorial: tutorial.md
      - Steps, spaces and seeds: interface.md
      - Making envs, and adapters: gymnasium.md
      - Wrappers: wrappers.md
      - Worker processes: pool.md
      - Scaling: scaling.md
      - Coming from gym3: from-gym3.md
  - Your own envs:
      - A twin for your own env: own-twins.md
      - Compiled envs: compiled.md
      - Envs in C: libenv.md
  - Experiments and data:
      - Checkpoints and evaluation: experiments.md
      - Recording: recording.md
      - Datasets: datasets.md
      - The Monitor and dashboards: monitor.md
      - Recipes: recipes.md
  - Play:
      - Playing and watching: playing.md
  - Remotes and servers:
      - Computer tasks: computer.md
      - Remote envs: remote.md
      - Serving over VNC: serving.md
      - Envs over HTTP: http.md
  - Reference:
      - API: api.md
      - The command: cli.md
      - Troubleshooting: troubleshooting.md
      - Limits and formats: limits.md
      - Glossary: glossary.md
      - Changelog: CHANGELOG.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
