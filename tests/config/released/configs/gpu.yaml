# Three models for one 24 GiB GPU, on vLLM. Needs the `vllm` extra.
models:
  qwen:
    model: Qwen/Qwen3-8B
    args: --max-model-len 8192
    aliases: [gpt-4o-mini]
    preload: true
  coder:
    model: Qwen/Qwen2.5-Coder-3B-Instruct
    gpu: 0.75  # It and embed are awake together; qwen has the card to itself.
    max_wait: 10s
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    gpu: 2GiB
budgets:
  sleepers_per_gpu: 4
  sleeper_gpu_memory: 10%
