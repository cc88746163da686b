# Two small chat models that share one device: while one is awake, the other sleeps.
# It needs no GPU. Run it with `fma serve configs/demo.yaml`.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    gpu: 1  # Take the whole device. Without this, both models would fit, and stay awake together.
    preload: true  # Start it at boot and put it to sleep, so that its first request is fast.
  smol-360m:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    gpu: 1
    preload: true
