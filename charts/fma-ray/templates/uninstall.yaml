{{- define "fma.uninstallJob" -}}
name: uninstall
events: post-delete
command: [fma, uninstall, --namespace, {{ quote .Release.Namespace }}]
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch, delete]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [fma-ray-bridge]
    verbs: [get, delete]
{{- end }}
{{- if .Values.kubernetes.enabled }}
# Once the bridge is gone, its finalizers would keep Pods terminating forever.
# This Job removes them.
{{- include "fma.hookJob" (set (include "fma.uninstallJob" . | fromYaml) "root" .) }}
{{- end }}
