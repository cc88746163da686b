# A model on half a GPU, scheduled by KAI. It goes with the chart's example dual-pods-kai.yaml.
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata: {name: coder}
spec:
  modelServerConfig:
    port: 8005
    options: --model Qwen/Qwen2.5-Coder-3B-Instruct --max-model-len 8192
---
# KAI never preempts a Deployment's Pods, as it would a ReplicaSet's. Their queue needs a GPU quota.
apiVersion: apps/v1
kind: Deployment
metadata: {name: coder}
spec:
  replicas: 1
  selector: {matchLabels: {requests: coder}}
  template:
    metadata:
      labels: {requests: coder, kai.scheduler/queue: default-queue}
      annotations: {dual-pods.llm-d.ai/inference-server-config: coder, gpu-fraction: "0.5"}
    spec:
      schedulerName: kai-scheduler
      nodeSelector: {nvidia.com/gpu.count: "8"}  # These are the nodes of Ray's workers.
      terminationGracePeriodSeconds: 150  # The Pod holds the GPU until its engine has drained.
      containers:
        - name: inference-server
          image: registry.example/fma-ray:0.2.0-slim
          command: [fma, requester]
          readinessProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 1}
