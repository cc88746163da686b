{{- define "fma.waitJob" -}}
name: wait
events: post-install,post-upgrade,post-rollback
weight: 10
once: true
command:
  - fma
  - wait
  - {{ quote .Release.Name }}
  - --namespace={{ .Release.Namespace }}
  - --timeout={{ int .Values.upgrade.waitSeconds }}
rules:
  - apiGroups: [ray.io]
    resources: [rayservices]
    resourceNames: [{{ quote .Release.Name }}]
    verbs: [get]
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
{{- end }}
{{- if .Values.upgrade.waitSeconds }}
# `helm --wait` reads only the RayService's condition Ready, which holds as long as any gateway
# answers. This Job waits for the workers and the models too, and fails if a change is refused.
{{- include "fma.hookJob" (set (include "fma.waitJob" . | fromYaml) "root" .) }}
{{- end }}
