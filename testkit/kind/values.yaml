# The release that check.sh installs. The head is on the one node that is never drained.
image: {repository: fma-ray, tag: check}
models:
  smol: {model: HuggingFaceTB/SmolLM2-135M-Instruct, replicas: {min: 1}}
workers:
  cpu: {gpus: 0, replicas: 2, cpu: 1, memory: 6Gi}
head:
  cpu: 1
  memory: 4Gi
  podSpec:
    nodeSelector: {node-role.kubernetes.io/control-plane: ""}
    tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
