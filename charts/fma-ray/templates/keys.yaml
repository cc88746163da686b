{{- if not .Values.keys.existingSecret }}
{{- $name := include "fma.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "fma.metadata" (list . $name) | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
