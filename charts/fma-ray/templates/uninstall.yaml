{{- if .Values.kubernetes.enabled }}
{{- $name := print .Release.Name "-uninstall" }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
# Once the bridge is gone, its finalizers would keep Pods terminating forever.
# This Job removes them.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "fma.metadata" (list . $name) | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{- include "fma.pullSecrets" . | indent 8 }}
      {{- with pick .Values.head.podSpec "nodeSelector" "tolerations" }}{{ toYaml . | nindent 6 }}{{ end }}
      containers:
        - name: uninstall
          image: {{ include "fma.image" (list . "cpu") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [fma, uninstall, --namespace, {{ quote .Release.Namespace }}]
          resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 512Mi}}
          securityContext:
            {{- include "fma.unprivileged" . | nindent 12 }}
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fma.metadata" (list . $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fma.metadata" (list . $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch, delete]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [fma-ray-bridge]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "fma.metadata" (list . $name) | nindent 2 }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
{{- end }}
