{{- if .Values.networkPolicy.enabled }}
{{- $ours := include "fma.labels" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fma.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $ours }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ toJson $ours }}}}]
    - from: [{{ toJson .Values.networkPolicy.operator }}]
      ports: [{port: dashboard}, {port: serve}]
    - ports: [{port: serve}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- if .Values.kubernetes.enabled }}
---
# A provider forwards to its engine, which is on whichever port the kernel gave it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fma.metadata" (list . (print .Release.Name "-providers")) | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ merge (dict "fma-ray/role" "worker") $ours | toJson }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: fma-ray/engine, operator: Exists}]}}]
{{- end }}
{{- end }}
