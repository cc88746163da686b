# One to four Pods of two GPUs each, with a shared model cache and a Pod that runs only a gateway.
# It needs storage that is ReadWriteMany, the Prometheus operator, and the Secret below:
#   kubectl create secret generic hugging-face --from-file=token=$HOME/.cache/huggingface/token
models:
  qwen:
    model: Qwen/Qwen3-8B
    args: --max-model-len 8192
    aliases: [gpt-4o-mini]
    replicas: {min: 1, max: 4}
  coder:
    model: Qwen/Qwen2.5-Coder-3B-Instruct
    gpu: 0.75
    preload: true
    idle_sleep: 10m
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
    gpu: 2GiB
    idle_sleep: 10m
autoscaling: {enabled: true}
workers:
  gpu: {gpus: 2, replicas: 1, maxReplicas: 4, memory: 128Gi}
gateway: {replicas: 2}
huggingFace: {existingSecret: hugging-face}
state: {size: 2Gi}
cache: {size: 200Gi}
monitoring: {podMonitor: true, alerts: true, dashboard: true}
