site_name: Fulmen
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - tables
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Kernels:
      - python.md
      - variants.md
      - gemm.md
      - linear-attention.md
      - drop-ins.md
      - cpp.md
      - cards.md
  - Models:
      - engine.md
      - scheduling.md
      - server.md
      - agents.md
      - vllm.md
      - replicas.md
      - models.md
      - big-models.md
  - Speed:
      - performance.md
      - benchmarks.md
      - profiling.md
  - Inside:
      - architecture.md
      - algorithm.md
      - hopper-kernels.md
      - gemm-kernels.md
      - cpu-kernels.md
      - building.md
      - contributing.md
  - 简体中文:
      - zh/index.md
      - zh/python.md
      - zh/cpp.md
      - zh/architecture.md
      - zh/performance.md
