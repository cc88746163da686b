models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub name or a folder is enough
  qwen:
    model: Qwen/Qwen3-8B
    engine: vllm
    args: --max-model-len 8192
    env: {VLLM_LOGGING_LEVEL: DEBUG}
    aliases: [gpt-4o-mini]
    gpu: 0.5
    replicas: {min: 0, max: 2, requests_each: 16}
    preload: true
    idle_sleep: 5m
    sleep_level: 1
    priority: 0
    max_wait: 30s
    max_queue: 2048
    drain_timeout: 2m
    start_timeout: 10m
    hang_timeout: 2m
budgets:
  sleepers_per_gpu: 8
  sleeper_gpu_memory: 10%
  host_memory: 70%
  eviction: weighted
  spare_copies: true
launchers:
  gpus: all
  per_node: 1
  cpu_devices: 1                  # see below
autoscaling:
  enabled: false
  idle_time: 10m
  cooldown: 1m
engines:
  vllm:
    python: /opt/vllm/bin/python  # by default, fma-ray's own
    fork: true
  torch:
    fork: true
