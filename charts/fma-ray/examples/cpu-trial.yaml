# Two small models share one CPU worker, and sleep to make room for each other. The whole release
# needs 3 cores and 12 GiB.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    preload: true
  smol-360m: HuggingFaceTB/SmolLM2-360M-Instruct
workers:
  cpu: {gpus: 0}
head: {cpu: 1, memory: 4Gi}
