site_name: Fulmen
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - tools/api_reference.py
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
      - masks-and-biases.md
      - gemm.md
      - linear-attention.md
      - drop-ins.md
      - flash-attn.md
      - transformers.md
      - cpp.md
      - gpus.md
  - Models:
      - engine.md
      - models.md
      - scheduling.md
      - speculative.md
      - lora.md
      - quantization.md
      - tensor-parallelism.md
      - rl.md
  - Serving:
      - server.md
      - agents.md
      - vllm.md
      - replicas.md
  - api.md
  - Speed:
      - performance.md
      - benchmarks.md
      - profiling.md
  - Inside:
      - architecture.md
      - algorithm.md
      - attention-kernels.md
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
