# The demo's models on real vLLM, without a GPU. `make install-vllm` builds the environment.
engines:
  vllm:
    python: ../.venv-vllm/bin/python
models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct
  smol-360m: HuggingFaceTB/SmolLM2-360M-Instruct
