{{/* These helpers read the values, and fill in the defaults that depend on other values. */}}

{{- define "fma.labels" -}}
app.kubernetes.io/part-of: fma-ray
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* The metadata of a namespaced object. It takes the root and the object's name. */}}
{{- define "fma.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "fma.labels" (first .) | nindent 2 }}
{{- end }}

{{/* The full name of an image. It takes the root and one of gpu, cpu and slim. */}}
{{- define "fma.image" -}}
{{- $ := first . -}}
{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}-{{ last . }}
{{- end }}

{{- define "fma.keysSecret" -}}
{{ .Values.keys.existingSecret | default (print .Release.Name "-keys") }}
{{- end }}

{{/*
The defaults of the values that are newer than release 0.1.0, as in values.yaml.
`helm upgrade --reuse-values` brings the old chart's defaults, which lack them.
*/}}
{{- define "fma.newDefaults" -}}
state: {accessMode: ReadWriteOnce}
autoscaler: {cpu: 0.5, memory: 1Gi}
serviceAccount: {name: ""}
service: {admissionPolicy: true}
drain: {graceSeconds: 600}
disruptionBudget: {enabled: true, maxUnavailable: 1}
{{- end }}

{{/* A section of the values, as YAML. It takes the root and a key of fma.newDefaults. */}}
{{- define "fma.section" -}}
{{- $ := index . 0 }}{{ $key := index . 1 }}
{{- $section := get (include "fma.newDefaults" $ | fromYaml) $key }}
{{- range $name, $value := index $.Values $key }}{{ $_ := set $section $name $value }}{{ end }}
{{- toYaml $section }}
{{- end }}

{{- define "fma.state" -}}
{{ include "fma.section" (list . "state") }}
{{- end }}

{{/* The source of a Pod's volume. It takes the root, `cache` or `state`, and the values there. */}}
{{- define "fma.volumeSource" -}}
{{- $ := index . 0 }}{{ $name := index . 1 }}{{ $volume := index . 2 }}
{{- if or $volume.existingClaim $volume.size -}}
persistentVolumeClaim: {claimName: {{ $volume.existingClaim | default (print $.Release.Name "-" $name) | quote }}}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}

{{/* Like toYaml, but it keeps the last line break, which may be part of a text: `stop: ["\n"]`. */}}
{{- define "fma.exactYaml" -}}
{{ print (toYaml .) "\n" }}
{{- end }}

{{/* The models as YAML, without any that is null, as after `--set models.old=null`. */}}
{{- define "fma.models" -}}
{{- $models := dict }}
{{- range $name, $model := .Values.models }}
{{- if $model }}{{ $_ := set $models $name $model }}{{ end }}
{{- end }}
{{- include "fma.exactYaml" $models }}
{{- end }}

{{/*
The worker groups as YAML, with their defaults. Each also gets its `name`, `fractional`, and
`gpuCount`, which is `gpus` rounded up: the number of GPUs that one of its Pods can see.
*/}}
{{- define "fma.workers" -}}
{{- $groups := dict }}
{{- range $name, $given := .Values.workers | default (dict "gpu" dict) }}
{{- if kindIs "map" $given }}
{{- $gpus := dig "gpus" 1 $given | float64 }}
{{- $gpuCount := ceil $gpus | int }}
{{- $replicas := dig "replicas" (ternary 0 1 (dig "borrowed" false $given)) $given | int }}
{{- $group := dict "gpus" $gpus "replicas" $replicas "maxReplicas" ($given.borrowed | default false | ternary 10000 $replicas) }}
{{- $_ := set $group "cpu" (mulf 4 $gpus | ceil | int | default 2) }}
{{- $_ := set $group "memory" (printf "%dGi" (mulf 64 $gpus | ceil | int | max 8)) }}
{{- $_ := set $group "sharedMemory" (printf "%dGi" (mul 2 $gpuCount | default 1)) }}
{{- $_ := set $group "image" (include "fma.image" (list $ (ternary "gpu" "cpu" (gt $gpuCount 0)))) }}
{{- range $key, $value := $given }}{{ if $value }}{{ $_ := set $group $key $value }}{{ end }}{{ end }}
{{- $_ := set (set $group "name" $name) "fractional" (and (gt $gpus 0.0) (lt $gpus 1.0)) }}
{{- $_ := set $groups $name (set $group "gpuCount" $gpuCount) }}
{{- end }}
{{- end }}
{{- include "fma.exactYaml" $groups }}
{{- end }}

{{/* fma-ray's config without its models, as YAML. A running controller cannot change any of it. */}}
{{- define "fma.settings" -}}
{{- $settings := pick .Values "budgets" "launchers" "engines" "autoscaling" | deepCopy }}
{{- with .Values.cors_origins }}{{ $_ := set $settings "cors_origins" . }}{{ end }}
{{- with .Values.request_log }}{{ $_ := set $settings "request_log" . }}{{ end }}
{{- /*
The chart sets cpu_devices itself. The controller starts before any worker has joined, so it would
conclude that the cluster has no GPUs.
*/}}
{{- $cpuSlots := 1 }}
{{- range include "fma.workers" . | fromYaml }}{{ if .gpuCount }}{{ $cpuSlots = 0 }}{{ end }}{{ end }}
{{- $launchers := $settings.launchers | default dict }}
{{- $_ := set $settings "launchers" (set $launchers "cpu_devices" (dig "cpu_devices" $cpuSlots $launchers)) }}
{{- if .Values.kubernetes.enabled }}
{{- $bridge := omit .Values.kubernetes "enabled" "admissionPolicy" }}
{{- $_ := set $bridge "namespace" .Release.Namespace }}
{{- $_ := set $bridge "provider_image" ($bridge.provider_image | default (include "fma.image" (list . "slim"))) }}
{{- with $bridge.image_pull_secrets | default .Values.image.pullSecrets }}
{{- $_ := set $bridge "image_pull_secrets" . }}
{{- end }}
{{- /* Engines on borrowed GPUs end with the Lease, so it has to outlast a restart of the head. */}}
{{- if .Values.redis.address }}
{{- $_ := set $bridge "lease_duration" ($bridge.lease_duration | default "3m") }}
{{- end }}
{{- $_ := set $settings "kubernetes" $bridge }}
{{- end }}
{{- toYaml $settings }}
{{- end }}
