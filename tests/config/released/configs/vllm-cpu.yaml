# The demo's models on real vLLM, without a GPU. `make install-vllm` builds the environment.
engines:
  vllm:
    python: ../.venv-vllm/bin/python
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    args: &cpu-flags --enforce-eager --max-model-len 1024 --dtype float32
  smol-360m:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    args: *cpu-flags
