# llm-d's dual Pods, on GPUs that KAI Scheduler divides. Each GPU node gets one worker, which
# borrows the requesters' GPUs rather than requesting its own.
# KAI's own chart needs global.gpuSharing=true.
# Models are InferenceServerConfigs: see configs/kubernetes/requester-kai.yaml.
kubernetes:
  enabled: true
  scaling_pods: {}  # These show the cluster autoscaler how many GPUs pending fractions need.
budgets:
  sleepers_per_gpu: 2
workers:
  gpu:
    borrowed: true
    gpus: 8  # This is how many GPUs each node has. Use a separate group for each size of node.
    cpu: 16
    memory: 256Gi
    podSpec:
      nodeSelector: {nvidia.com/gpu.count: "8"}
