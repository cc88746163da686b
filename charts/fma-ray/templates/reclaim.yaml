{{- define "fma.reclaimJob" -}}
name: reclaim
events: pre-upgrade
command: [fma, reclaim, {{ quote .Release.Name }}, --namespace, {{ quote .Release.Namespace }}]
rules:
  - apiGroups: [ray.io]
    resources: [rayservices]
    resourceNames: [{{ quote .Release.Name }}]
    verbs: [get, patch]
{{- end }}
{{- if and (semverCompare ">=4.0.0-0" .Capabilities.HelmVersion.Version) (include "fma.operatorOwnsSpec" .) }}
# An earlier chart left it to KubeRay to add its finalizer, and KubeRay has owned part of the spec
# since. This Job ends that, or Helm 4 would stop with a conflict. It runs once.
{{- include "fma.hookJob" (set (include "fma.reclaimJob" . | fromYaml) "root" .) }}
{{- end }}
