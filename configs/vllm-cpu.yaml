# The demo's models on vLLM's CPU build. Run `make install-vllm` first, to create .venv-vllm.
engines:
  vllm:
    python: ../.venv-vllm/bin/python
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    gpu: 1  # Take the whole device. Without this, both models would fit, and stay awake together.
  smol-360m:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    gpu: 1
