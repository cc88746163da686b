# llm-d's dual Pods, on GPUs that KAI Scheduler divides. Each GPU node gets a worker that requests
# none. Models are InferenceServerConfigs: see configs/kubernetes/requester-kai.yaml.
kubernetes:
  enabled: true
  scaling_pods: {}  # Shows the cluster autoscaler what pending fractions need.
budgets:
  sleepers_per_gpu: 2
workers:
  gpu:
    borrowed: true
    gpus: 8  # As many as each of its nodes has. Make a group for each size of node.
    cpu: 16
    memory: 256Gi
    podSpec:
      nodeSelector: {nvidia.com/gpu.count: "8"}
