{{- define "fma.serviceSpec" -}}
type: {{ .Values.service.type }}
ports: [{name: serve, port: 8000}]
{{- end }}
{{- if include "fma.ownsService" . }}
# The chart makes this Service, so that its type and annotations change in one write. KubeRay finds
# it by its name, and sets its selector to the Ray cluster that has the traffic.
apiVersion: v1
kind: Service
metadata:
  {{- include "fma.metadata" (list . (print .Release.Name "-serve-svc")) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec: {{- include "fma.serviceSpec" . | nindent 2 }}
{{- end }}
