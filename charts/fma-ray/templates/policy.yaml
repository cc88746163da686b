{{- if and .Values.kubernetes.enabled .Values.kubernetes.admissionPolicy }}
{{- $name := print "fma-ray-bridge-" .Release.Namespace }}
# Only the bridge may write the labels and annotations that it manages, and nobody else may change
# what a bound requester asks for. k8s_bridge/names.py explains each key.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "fma.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status]
  matchConditions:
    - name: not-the-bridge
      expression: >-
        request.userInfo.username != 'system:serviceaccount:' + request.namespace + ':{{ include "fma.account" . }}'
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: oldLabels
      expression: "oldObject == null ? {} : oldObject.metadata.?labels.orValue({})"
    - name: oldAnnotations
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: changedLabels
      expression: >-
        (['dual', 'instance', 'sleeping', 'launcher-config-name', 'node-name']
          .map(key, 'dual-pods.llm-d.ai/' + key) + ['fma-ray/engine'])
        .filter(key, variables.labels[?key] != variables.oldLabels[?key])
    - name: changedAnnotations
      expression: >-
        (['status', 'accelerators', 'requester', 'nominal'].map(key, 'dual-pods.llm-d.ai/' + key)
          + ['model', 'serving', 'route', 'owned-gpus', 'part'].map(key, 'fma-ray/' + key))
        .filter(key, variables.annotations[?key] != variables.oldAnnotations[?key])
    - name: changedRequests
      expression: >-
        ['inference-server-config', 'server-patch', 'admin-port']
        .map(key, 'dual-pods.llm-d.ai/' + key)
        .filter(key, variables.annotations[?key] != variables.oldAnnotations[?key])
  validations:
    - expression: size(variables.changedLabels) == 0
      messageExpression: "'only fma-ray may set the label ' + variables.changedLabels[0]"
    - expression: size(variables.changedAnnotations) == 0
      messageExpression: "'only fma-ray may set the annotation ' + variables.changedAnnotations[0]"
    - expression: >-
        !('dual-pods.llm-d.ai/dual' in variables.oldLabels) || size(variables.changedRequests) == 0
      messageExpression: "variables.changedRequests[0] + ' cannot change while the Pod is bound'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "fma.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
{{- end }}
