{{- range $name, $volume := dict "cache" .Values.cache "state" (include "fma.state" . | fromYaml) }}
{{- if $volume.size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fma.metadata" (list $ (print $.Release.Name "-" $name)) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $volume.accessMode }}]
  resources: {requests: {storage: {{ quote $volume.size }}}}
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
