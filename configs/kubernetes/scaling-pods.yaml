# What `kubernetes.scaling_pods` adds to the bridge's RBAC. The chart grants the same.
apiVersion: v1
kind: ServiceAccount
metadata: {name: scaling-pod, namespace: fma-system}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fma-ray-pending-pods}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fma-ray-pending-pods-fma-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fma-ray-pending-pods}
subjects: [{kind: ServiceAccount, name: fma-ray, namespace: fma-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fma-ray-scaling-pods, namespace: fma-system}
rules:
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fma-ray-scaling-pods, namespace: fma-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fma-ray-scaling-pods}
subjects: [{kind: ServiceAccount, name: fma-ray, namespace: fma-system}]
