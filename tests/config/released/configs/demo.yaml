# Two small chat models that take turns on one device. A CPU is enough.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    preload: true  # Start it at boot and put it to sleep, so that the first request is a wake.
  smol-360m:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    preload: true
