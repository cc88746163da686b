{{/* The values, with the defaults that depend on other values. Each of these gives YAML. */}}

{{- define "fma.labels" -}}
app.kubernetes.io/part-of: fma-ray
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Takes the root and a name. */}}
{{- define "fma.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "fma.labels" (first .) | nindent 2 }}
{{- end }}

{{/* Takes the root and one of gpu, cpu and slim. */}}
{{- define "fma.image" -}}
{{- $ := first . -}}
{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}-{{ last . }}
{{- end }}

{{- define "fma.keysSecret" -}}
{{ .Values.keys.existingSecret | default (print .Release.Name "-keys") }}
{{- end }}

{{/* A null takes a model out, as with `--set models.old=null`. */}}
{{- define "fma.models" -}}
{{- $models := dict }}
{{- range $name, $model := .Values.models }}
{{- if $model }}{{ $_ := set $models $name $model }}{{ end }}
{{- end }}
{{- toYaml $models }}
{{- end }}

{{- define "fma.workers" -}}
{{- $groups := dict }}
{{- range $name, $given := .Values.workers | default (dict "gpu" dict) }}
{{- if kindIs "map" $given }}
{{- $gpus := dig "gpus" 1 $given | float64 }}
{{- $cards := ceil $gpus | int }}
{{- $replicas := dig "replicas" (ternary 0 1 (dig "borrowed" false $given)) $given | int }}
{{- $group := dict "gpus" $gpus "replicas" $replicas "maxReplicas" ($given.borrowed | default false | ternary 10000 $replicas) }}
{{- $_ := set $group "cpu" (mulf 4 $gpus | ceil | int | default 2) }}
{{- $_ := set $group "memory" (printf "%dGi" (mulf 64 $gpus | ceil | int | max 8)) }}
{{- $_ := set $group "sharedMemory" (printf "%dGi" (mul 2 $cards | default 1)) }}
{{- $_ := set $group "image" (include "fma.image" (list $ (ternary "gpu" "cpu" (gt $cards 0)))) }}
{{- range $key, $value := $given }}{{ if $value }}{{ $_ := set $group $key $value }}{{ end }}{{ end }}
{{- $_ := set $groups $name (set $group "cards" $cards) }}
{{- end }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* fma-ray's config, less its models: all that a running controller cannot change. */}}
{{- define "fma.settings" -}}
{{- $settings := pick .Values "budgets" "launchers" "engines" "autoscaling" | deepCopy }}
{{- with .Values.cors_origins }}{{ $_ := set $settings "cors_origins" . }}{{ end }}
{{- /* The controller starts before any GPU has joined, and would take that to mean there is none. */}}
{{- $slots := 1 }}
{{- range include "fma.workers" . | fromYaml }}{{ if .cards }}{{ $slots = 0 }}{{ end }}{{ end }}
{{- $launchers := $settings.launchers | default dict }}
{{- $_ := set $settings "launchers" (set $launchers "cpu_devices" (dig "cpu_devices" $slots $launchers)) }}
{{- if .Values.kubernetes.enabled }}
{{- $bridge := omit .Values.kubernetes "enabled" "admissionPolicy" }}
{{- $_ := set $bridge "namespace" .Release.Namespace }}
{{- $_ := set $bridge "provider_image" ($bridge.provider_image | default (include "fma.image" (list . "slim"))) }}
{{- $_ := set $settings "kubernetes" $bridge }}
{{- end }}
{{- toYaml $settings }}
{{- end }}
