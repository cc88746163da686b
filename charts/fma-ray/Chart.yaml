apiVersion: v2
name: fma-ray
description: Serve many language models from few GPUs, on KubeRay
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
annotations:
  fma-ray/ray-version: 2.61.0
