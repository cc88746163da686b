# Ray's dashboard calls the cloud metadata addresses to learn where it runs, even with usage
# statistics off. It skips that if it finds this file in its home directory.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fma.metadata" (list . (print .Release.Name "-bootstrap")) | nindent 2 }}
  {{- include "fma.keptForRedisCleanup" . }}
data:
  ray_bootstrap_config.yaml: "provider: {type: local}"
