{{- define "fma.serviceSpec" -}}
type: {{ .Values.service.type }}
ports: [{name: serve, port: 8000}]
{{- end }}
{{- if include "fma.ownsService" . }}
# The chart makes this Service, so that its type and annotations change in one write. KubeRay finds
# it by its name, and sets its selector to the Ray cluster that has the traffic.
apiVersion: v1
kind: Service
metadata:
  {{- include "fma.metadata" (list . (print .Release.Name "-serve-svc")) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec: {{- include "fma.serviceSpec" . | nindent 2 }}
{{- $service := include "fma.section" (list . "service") | fromYaml }}
{{- if and $service.admissionPolicy (eq $service.type "LoadBalancer") $service.annotations }}
{{- $name := printf "%s-serve-svc.%s" .Release.Name .Release.Namespace }}
{{- $order := dict "argocd.argoproj.io/sync-wave" "-1" "argocd.argoproj.io/sync-options" "PruneLast=true" }}
---
# With the selector, KubeRay also writes the type that the RayService has, but no annotation. If an
# upgrade has changed only one of the two objects, that could make an internal load balancer public.
# An upgrade that drops this policy does so last, and only if every other write has succeeded.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "fma.labels" . | nindent 4 }}
  annotations: {{ toJson $order }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [services]
        resourceNames: [{{ .Release.Name }}-serve-svc]
  validations:
    - expression: >-
        object.spec.type == oldObject.spec.type
        || !has(object.spec.selector) || object.spec.?selector == oldObject.spec.?selector
      message: KubeRay may not change this Service's type. Finish or roll back the last Helm upgrade
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "fma.labels" . | nindent 4 }}
  annotations: {{ toJson $order }}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
{{- end }}
