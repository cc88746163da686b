{{/*
A hook's Job, with an account that exists only while it runs. It takes a dict with:
  root     the root
  name     what follows the release's name in the objects' names
  events   the value of helm.sh/hook
  command  the container's command, which runs in the cpu image
  rules    the rules of the account's Role
  weight   its place among the hooks of one event, from 1, which is the default
  once     if true, a command that fails is not run again
*/}}
{{- define "fma.hookJob" -}}
{{- $ := .root }}
{{- $name := printf "%s-%s" $.Release.Name .name }}
{{- $hook := dict "helm.sh/hook" .events "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "fma.metadata" (list $ $name) | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" (toString (.weight | default 1))) $hook | toJson }}
spec:
  backoffLimit: {{ .once | default false | ternary 0 4 }}
  template:
    metadata: {labels: {fma-ray/role: hook}}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{- include "fma.pullSecrets" $ | indent 8 }}
      {{- with pick $.Values.head.podSpec "nodeSelector" "tolerations" }}{{ toYaml . | nindent 6 }}{{ end }}
      {{- with dig "affinity" "nodeAffinity" "" $.Values.head.podSpec }}
      affinity: {nodeAffinity: {{ toJson . }}}
      {{- end }}
      containers:
        - name: {{ .name }}
          image: {{ include "fma.image" (list $ "cpu") | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: {{ toJson .command }}
          resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 512Mi}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "fma.unprivileged" $ | nindent 12 }}
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fma.metadata" (list $ $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fma.metadata" (list $ $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "fma.metadata" (list $ $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}]
{{- end }}
