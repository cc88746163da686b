# A model, and one requester Pod for it. Scale the ReplicaSet to 0 and back to 1, and the same
# provider Pod wakes again.
apiVersion: fma.llm-d.ai/v1alpha1
kind: InferenceServerConfig
metadata: {name: smol}
spec:
  modelServerConfig:
    port: 8005
    options: --model HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 1024
    labels: {serves: smol}  # A Service or an InferencePool can select providers by this.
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
          image: fma-ray  # Use any image in which fma-ray is installed.
          command: [fma, requester]
          readinessProbe: {httpGet: {path: /ready, port: 8080}, periodSeconds: 1}
          resources: {limits: {nvidia.com/gpu: 1}}
