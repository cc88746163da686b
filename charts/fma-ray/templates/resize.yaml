{{/*
"true" unless Helm can see that the running Ray clusters already have the sizes in the values. It
cannot see that under `helm template`.
*/}}
{{- define "fma.mayNeedResize" -}}
{{- if not (include "fma.liveRayService" . | fromYaml) }}true
{{- else }}
{{- $wanted := dict }}
{{- $service := include (print .Template.BasePath "/rayservice.yaml") . | fromYaml }}
{{- range $service.spec.rayClusterConfig.workerGroupSpecs }}{{ $_ := set $wanted .groupName . }}{{ end }}
{{- range include "fma.liveClusters" . | fromYamlArray }}
{{- range $live := .spec.workerGroupSpecs }}
{{- with get $wanted $live.groupName }}
{{- $borrowed := dig "template" "metadata" "labels" "fma-ray/borrowed" "" . }}
{{- if ne (int .maxReplicas) (int $live.maxReplicas) }}true{{ end }}
{{- if and (not $borrowed) (ne (int .minReplicas) (int $live.minReplicas)) }}true{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "fma.resizeJob" -}}
name: resize
{{- /* A rollback runs the hooks that its target stored, so it cannot look at the cluster first. */}}
events: post-rollback{{ if include "fma.mayNeedResize" . }},post-upgrade{{ end }}
once: true
command: [fma, resize, {{ quote .Release.Name }}, --namespace, {{ quote .Release.Namespace }}]
rules:
  - apiGroups: [ray.io]
    resources: [rayservices]
    resourceNames: [{{ quote .Release.Name }}]
    verbs: [get]
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
{{- end }}
# KubeRay reads the groups' sizes only when it creates a cluster. This Job sets them in one that runs.
{{- include "fma.hookJob" (set (include "fma.resizeJob" . | fromYaml) "root" .) }}
