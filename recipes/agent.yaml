# The model of agent.py. Tool calls need vLLM, so first run `make install-vllm`.
# Run it with `fma serve recipes/agent.yaml`.
engines:
  vllm:
    python: ../.venv-vllm/bin/python  # Leave this section out if vLLM is installed with fma-ray.
models:
  agent:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    args: --enable-auto-tool-choice --tool-call-parser hermes --chat-template ./tools.jinja
