{{- $budget := include "fma.section" (list . "disruptionBudget") | fromYaml }}
{{- if $budget.enabled }}
{{- $sizes := dict }}
{{- range $name, $group := include "fma.workers" . | fromYaml }}
{{- /* A borrowed worker cannot move to another node, so there would be nothing to wait for. */}}
{{- if not $group.borrowed }}{{ $_ := set $sizes $name $group.replicas }}{{ end }}
{{- end }}
{{- with sub .Values.gateway.replicas 1 }}{{ $_ := set $sizes "gateway" . }}{{ end }}
{{- range $name, $replicas := $sizes }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "fma.metadata" (list $ (print $.Release.Name "-" $name)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fma.labels" $ | nindent 6 }}
      ray.io/group: {{ quote $name }}
  # A RayCluster has no scale subresource, so `maxUnavailable` here would refuse every eviction.
  minAvailable: {{ sub $replicas $budget.maxUnavailable | max 0 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
{{- end }}
