# Three models on one 24 GiB GPU, served by vLLM. It needs the `vllm` extra.
models:
  qwen:
    model: Qwen/Qwen3-8B
    args: --max-model-len 8192
    aliases: [gpt-4o-mini]
    preload: true
  coder:
    model: Qwen/Qwen2.5-Coder-3B-Instruct
    gpu: 0.75  # This leaves room for embed to be awake too. qwen takes the whole GPU.
    max_wait: 10s
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    gpu: 2GiB
budgets:
  sleepers_per_gpu: 4
  sleeper_gpu_memory: 20%
