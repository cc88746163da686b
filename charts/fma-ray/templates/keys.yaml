{{- define "fma.keepKeysJob" -}}
command: [fma, keep-keys, {{ quote .Release.Name }}, --namespace, {{ quote .Release.Namespace }}]
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "fma.keysSecret" . | quote }}]
    verbs: [get, patch]
{{- end }}
{{- if not .Values.keys.existingSecret }}
{{- $name := include "fma.keysSecret" . }}
{{- /* An upgrade keeps the keys that the Secret has. */}}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "fma.metadata" (list . $name) | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- /* What only renders the chart never rolls it back, and might run both Jobs at once. */}}
{{- if include "fma.seesCluster" . }}
{{- $job := set (include "fma.keepKeysJob" . | fromYaml) "root" . }}
{{- /* An upgrade also puts back what a failed rollback has left aside. */}}
{{- $after := hasKey $existing "api-key.kept" | ternary "post-rollback,post-upgrade" "post-rollback" }}
---
# A rollback would bring back the keys above, even if they have been replaced since. These two Jobs
# set the current ones aside, and put them back.
{{- include "fma.hookJob" (merge (dict "name" "keys-aside" "events" "pre-rollback") $job) }}
---
{{- include "fma.hookJob" (merge (dict "name" "keys-back" "events" $after "command" (append $job.command "--restore")) $job) }}
{{- end }}
{{- end }}
