{{- $account := dict "kind" "ServiceAccount" "name" (include "fma.account" .) "namespace" .Release.Namespace }}
{{- $clusterWide := print "fma-ray-bridge-" .Release.Namespace }}
{{- $scalingPods := kindIs "map" .Values.kubernetes.scaling_pods }}
# The head Pod, and so the bridge, runs as this account. With autoscaling, KubeRay also grants it
# what Ray's autoscaler needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fma.metadata" (list . $account.name) | nindent 2 }}
  {{- include "fma.keptForRedisCleanup" . }}
{{- if .Values.kubernetes.enabled }}
---
# The Role's name is fixed, so that Helm refuses a second bridge in the namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "fma.metadata" (list . "fma-ray-bridge") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpu-map], verbs: [list, watch]}
  # The bridge writes a Secret for each provider. Neither verb lets it read a Secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create, update]}
  # The bridge has the API server apply a server patch to a PodTemplate, as a dry run.
  - {apiGroups: [""], resources: [podtemplates], verbs: [create, update, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [fma-ray-bridge]
    verbs: [get, update]
  - apiGroups: [fma.llm-d.ai]
    resources: [inferenceserverconfigs, launcherconfigs, launcherpopulationpolicies]
    verbs: [list, watch]
  - apiGroups: [fma.llm-d.ai]
    resources:
      - inferenceserverconfigs/status
      - launcherconfigs/status
      - launcherpopulationpolicies/status
    verbs: [patch]
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, watch, patch]}
  - {apiGroups: [ray.io], resources: [rayservices], verbs: [list, watch]}
  {{- if $scalingPods }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "fma.metadata" (list . "fma-ray-bridge") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fma-ray-bridge}
subjects: [{{ toJson $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterWide }}
  labels: {{- include "fma.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  {{- if $scalingPods }}
  # Scaling Pods stand in for pending Pods from any namespace.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterWide }}
  labels: {{- include "fma.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterWide }}}
subjects: [{{ toJson $account }}]
{{- if $scalingPods }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fma.metadata" (list . "scaling-pod") | nindent 2 }}
automountServiceAccountToken: false
imagePullSecrets: {{- include "fma.pullSecrets" . | indent 2 }}
{{- end }}
{{- end }}
