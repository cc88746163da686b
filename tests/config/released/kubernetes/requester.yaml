# A model, and one requester for it. Scale it to 0 and back to see the same provider wake.
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata: {name: smol}
spec:
  modelServerConfig:
    port: 8005
    options: --model HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 1024
    labels: {serves: smol}  # For a Service or an InferencePool to select.
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: smol}
spec:
  replicas: 1
  selector: {matchLabels: {requests: smol}}
  template:
    metadata:
      labels: {requests: smol}
      annotations: {dual-pods.llm-d.ai/inference-server-config: smol}
    spec:
      containers:
        - name: inference-server
          image: fma-ray  # Any image in which this package is installed.
          command: [fma, requester]
          readinessProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 1}
          resources: {limits: {nvidia.com/gpu: 1}}
