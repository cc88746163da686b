# Two small models that take turns on one CPU worker. It needs 3 cores and 12 GiB in all.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    preload: true
  smol-360m: HuggingFaceTB/SmolLM2-360M-Instruct
workers:
  cpu: {gpus: 0}
head: {cpu: 1, memory: 4Gi}
