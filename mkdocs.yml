site_name: adamfn
nav:
  - Home: index.md
  - Optimizers and options: optimizers.md
  - Choosing an optimizer: guide.md
  - Coming from optax or PyTorch: switching.md
  - Fine-tuning: finetuning.md
  - Low precision: precision.md
  - minimize: minimize.md
  - Sparse gradients: sparse.md
  - Frameworks, checkpoints, devices: ecosystem.md
  - Benchmarks: benchmarks.md
  - API: api.md
  - Internals:
      - Writing an optimizer: extending.md
      - Stored formats: formats.md
      - Architecture: architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 3
