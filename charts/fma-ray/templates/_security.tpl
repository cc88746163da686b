{{/* These helpers say as whom the Pods run, and with what rights. */}}

{{/*
A container's security context, which meets the "restricted" Pod Security Standard. It names no
user, so the container runs as the one that the platform assigns, or else as its image's.
*/}}
{{- define "fma.unprivileged" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
Gives a Ray Pod the ids that it cannot do without. It takes the root and the Pod's spec.

An image of the user's own may run as root, and a volume may be open only to root.
OpenShift assigns both ids itself, and refuses a Pod that names others.
*/}}
{{- define "fma.setIds" -}}
{{- $ := index . 0 }}{{ $spec := index . 1 }}
{{- if not ($.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $ids := dict }}
{{- if not (has (first $spec.containers).image (list (include "fma.image" (list $ "cpu")) (include "fma.image" (list $ "gpu")))) }}
{{- $_ := merge $ids (dict "runAsUser" 1000 "runAsGroup" 1000) }}
{{- end }}
{{- range $spec.volumes }}
{{- if not (or (hasKey . "emptyDir") (has .name (list "bootstrap" "keys"))) }}
{{- $_ := merge $ids (dict "fsGroup" 1000 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
{{- end }}
{{- $_ := mergeOverwrite $spec (dict "securityContext" $ids) }}
{{- end }}
{{- end }}

{{- define "fma.pullSecrets" -}}
{{- range .Values.image.pullSecrets }}
- name: {{ quote . }}
{{- else }} []
{{- end }}
{{- end }}

{{/* The name of the account that the head, and so the bridge, runs as. */}}
{{- define "fma.account" -}}
{{ (include "fma.section" (list . "serviceAccount") | fromYaml).name | default .Release.Name }}
{{- end }}

{{/*
Metadata that keeps an object through `helm uninstall`, if there is a Redis. KubeRay cleans Redis
with a copy of the head Pod once that has gone, and the copy needs whatever the head did.
*/}}
{{- define "fma.keptForRedisCleanup" -}}
{{- if .Values.redis.address }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- end }}
