# The demo's models on vLLM's CPU build. Run `make install-vllm` first, to create .venv-vllm.
engines:
  vllm:
    python: ../.venv-vllm/bin/python
models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct
  smol-360m: HuggingFaceTB/SmolLM2-360M-Instruct
