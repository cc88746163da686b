{{- if .Values.networkPolicy.enabled }}
{{- $ours := include "fma.labels" . | fromYaml }}
# The release's Pods may reach each other on any port. KubeRay's operator may reach the dashboard
# and the gateway, and clients may reach only the gateway.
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
# Providers may reach any port of a worker, because the kernel picks each engine's port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fma.metadata" (list . (print .Release.Name "-providers")) | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ merge (dict "fma-ray/role" "worker") $ours | toJson }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: fma-ray/engine, operator: Exists}]}}]
---
# A provider asks for no key. By default only the namespace's own Pods may reach one: whoever can
# create those can read the keys anyway. The bridge, on the head, always may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fma.metadata" (list . (print .Release.Name "-provider-ports")) | nindent 2 }}
spec:
  podSelector: {matchExpressions: [{key: fma-ray/engine, operator: Exists}]}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ merge (dict "fma-ray/role" "head") $ours | toJson }}}}]
    - from: {{ .Values.networkPolicy.providerClients | default (list (dict "podSelector" dict)) | toJson }}
{{- end }}
{{- end }}
