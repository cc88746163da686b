# The bridge's account, for Ray's head Pod, and all that it may do. For another namespace, replace
# every `fma-system`.
apiVersion: v1
kind: Namespace
metadata:
  name: fma-system
  labels: {fma-ray/bridge: "true"}  # Turns on the admission policy.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fma-ray, namespace: fma-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fma-ray, namespace: fma-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpu-map], verbs: [list, watch]}
  # Each provider's own. Neither verb reads what a Secret holds.
  - {apiGroups: [""], resources: [secrets], verbs: [create, update]}
  # The API server applies a server-patch to one of these, as a dry run.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fma-ray, namespace: fma-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fma-ray}
subjects: [{kind: ServiceAccount, name: fma-ray, namespace: fma-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fma-ray-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fma-ray-nodes-fma-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fma-ray-nodes}
subjects: [{kind: ServiceAccount, name: fma-ray, namespace: fma-system}]
