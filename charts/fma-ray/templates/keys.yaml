{{- if not .Values.keys.existingSecret }}
{{- $name := include "fma.keysSecret" . }}
{{- /* An upgrade keeps the keys that the first install generated. */}}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "fma.metadata" (list . $name) | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
