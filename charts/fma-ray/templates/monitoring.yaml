{{- $labels := merge (include "fma.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
# Every gateway reports the metrics of the whole cluster, so only the head's gateway is scraped.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ .Release.Name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson $labels }}}
spec:
  selector:
    matchLabels:
      {{- include "fma.labels" . | nindent 6 }}
      fma-ray/role: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      {{- if or .Values.monitoring.keyNames (not .Values.keys.insecure) }}
      authorization:
        credentials:
          name: {{ include "fma.keysSecret" . | quote }}
          key: {{ .Values.monitoring.keyNames | default false | ternary "admin-key" "api-key" }}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ .Release.Name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson $labels }}}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  fma-ray.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
