{{- if .Values.cache.size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "fma.metadata" (list . (print .Release.Name "-cache")) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  resources: {requests: {storage: {{ quote .Values.cache.size }}}}
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
