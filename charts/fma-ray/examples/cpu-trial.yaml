# Two small models share one CPU worker, and sleep to make room for each other. The whole release
# needs 3 cores and 12 GiB.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    gpu: 1  # Take the whole device. Without this, both models would fit, and stay awake together.
    preload: true
  smol-360m:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    gpu: 1
workers:
  cpu: {gpus: 0}
head: {cpu: 1, memory: 4Gi}
