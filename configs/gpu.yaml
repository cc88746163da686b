# Three models for one 24 GiB GPU, on vLLM. Needs the `vllm` extra.
models:
  qwen:
    model: Qwen/Qwen3-8B
    args: --max-model-len 8192
    aliases: [gpt-4o-mini]
    preload: true
  coder:
    model: Qwen/Qwen2.5-Coder-3B-Instruct
    drain_timeout: 30s
  embed: sentence-transformers/all-MiniLM-L6-v2
budgets:
  sleepers_per_gpu: 4
  sleeper_gpu_memory: 10%
