# Ray's dashboard asks the cloud metadata addresses where it runs, even with usage statistics off,
# unless it finds this file in its home.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fma.metadata" (list . (print .Release.Name "-bootstrap")) | nindent 2 }}
data:
  ray_bootstrap_config.yaml: "provider: {type: local}"
