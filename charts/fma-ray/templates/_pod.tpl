{{/* These helpers build the Pod templates of the Ray cluster. _container.tpl has the container. */}}

{{/*
A Ray Pod's template, with the user's labels, annotations and podSpec merged in. It takes the root,
a role (head, gateway or worker) and that group's values.
*/}}
{{- define "fma.pod" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 }}
{{- $pod := include "fma.basePod" . | fromYaml }}
{{- if $pod.Error }}{{ fail $pod.Error }}{{ end }}
{{- include "fma.setIds" (list $ $pod.spec) }}
{{- $_ := set $pod.metadata "labels" (merge $pod.metadata.labels ($group.labels | default dict)) }}
{{- $defaults := include "fma.clusterAutoscalerHints" . | fromYaml }}
{{- $_ := set $pod.metadata "annotations" (merge $pod.metadata.annotations ($group.annotations | default dict) $defaults) }}
{{- $_ := set $pod "spec" (mergeOverwrite $pod.spec (deepCopy ($group.podSpec | default dict))) }}
{{- if eq $role "head" }}{{ include "fma.keepHeadsTogether" (list $ $pod) }}{{ end }}
{{- toYaml $pod }}
{{- end }}

{{/*
The annotations that let the cluster autoscaler remove a Pod's node, which its emptyDirs would
prevent. It takes the same arguments as fma.pod.
*/}}
{{- define "fma.clusterAutoscalerHints" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 }}
{{- /* Without Redis, evicting the head ends every engine. */}}
cluster-autoscaler.kubernetes.io/safe-to-evict: {{ or (ne $role "head") (not (empty $.Values.redis.address)) | quote }}
{{- if $group.borrowed }}
# Every other node has such a worker already, so the autoscaler must not look for room for this one.
cluster-autoscaler.kubernetes.io/daemonset-pod: "true"
cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
{{- end }}
{{- end }}

{{/*
How long a Pod may take to drain. It takes the same arguments as fma.pod. The head gets longer than
any other Pod, because their requests need it until they end.
*/}}
{{- define "fma.graceSeconds" -}}
{{- $ := index . 0 }}
{{- $seconds := (include "fma.section" (list $ "drain") | fromYaml).graceSeconds }}
{{- if eq (index . 1) "head" }}
{{- range append (include "fma.workers" $ | fromYaml | values) $.Values.gateway }}
{{- $seconds = max $seconds (dig "podSpec" "terminationGracePeriodSeconds" 0 .) }}
{{- end }}
{{- $seconds = add $seconds 15 }}
{{- end }}
{{- dig "podSpec" "terminationGracePeriodSeconds" $seconds (index . 2) | int }}
{{- end }}

{{/*
Keeps the heads that use one claim on one node. It takes the root and the head's template.

During an upgrade, the old and the new head both write the request log. SQLite allows that only on
one machine, and a ReadWriteOnce volume would not attach to a second node anyway. A head that is
alone may go anywhere, because its affinity matches itself.
*/}}
{{- define "fma.keepHeadsTogether" -}}
{{- $ := index . 0 }}{{ $pod := index . 1 }}
{{- $state := include "fma.state" $ | fromYaml }}
{{- if or $state.existingClaim $state.size }}
{{- $claim := $state.existingClaim | default (print $.Release.Name "-state") }}
{{- $label := dict "fma-ray/state-claim" (sha256sum $claim | trunc 16) }}
{{- $_ := merge $pod.metadata.labels $label }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $label) }}
{{- $terms := append (dig "affinity" "podAffinity" $required list $pod.spec) $term }}
{{- $_ := mergeOverwrite $pod.spec (dict "affinity" (dict "podAffinity" (dict $required $terms))) }}
{{- end }}
{{- end }}

{{/* The template before the user's additions. It takes the same arguments as fma.pod. */}}
{{- define "fma.basePod" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 }}
{{- $worker := eq $role "worker" }}
metadata:
  labels:
    {{- include "fma.labels" $ | nindent 4 }}
    fma-ray/role: {{ $role }}
    {{- if $group.borrowed }}
    fma-ray/borrowed: "true"
    {{- end }}
  annotations:
    # KubeRay does not apply a change to any of these values to a running cluster. Their hash is
    # part of the Pod template, so that a change makes KubeRay create a new cluster.
    {{- $fixed := list (pick ($group.podSpec | default dict) "tolerations" "schedulingGates") }}
    {{- if eq $role "head" }}{{ $fixed = append $fixed (include "fma.settings" $) }}{{ end }}
    fma-ray/settings: {{ toJson $fixed | sha256sum | trunc 16 | quote }}
    {{- if $group.fractional }}
    gpu-fraction: {{ quote $group.gpus }}
    # podgroups.yaml says why the chart makes the PodGroup.
    kai.scheduler/skip-podgrouper: "true"
    pod-group-name: {{ printf "%s-%s" $.Release.Name $group.name }}
    {{- end }}
spec:
  {{- if eq $role "head" }}
  serviceAccountName: {{ include "fma.account" $ | quote }}
  automountServiceAccountToken: {{ or $.Values.kubernetes.enabled $.Values.autoscaling.enabled false }}
  {{- else }}
  automountServiceAccountToken: false
  {{- end }}
  # With service links, a Service named fma or ray would set FMA_* or RAY_* variables.
  enableServiceLinks: false
  {{- if $.Values.image.pullSecrets }}
  imagePullSecrets: {{- include "fma.pullSecrets" $ | indent 4 }}
  {{- end }}
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  terminationGracePeriodSeconds: {{ include "fma.graceSeconds" . }}
  {{- if eq $role "gateway" }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchExpressions: [{key: fma-ray/role, operator: In, values: [head, gateway]}]
  {{- end }}
  {{- if $group.gpuCount }}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  {{- end }}
  {{- if $group.fractional }}
  schedulerName: kai-scheduler
  {{- end }}
  {{- with $group.claimTemplate }}
  resourceClaims: [{name: gpus, resourceClaimTemplateName: {{ quote . }}}]
  {{- end }}
  {{- if $group.borrowed }}
  runtimeClassName: nvidia
  {{- if not (or (dig "podSpec" "nodeSelector" "" $group) (dig "podSpec" "affinity" "nodeAffinity" "" $group)) }}
  nodeSelector: {nvidia.com/gpu.present: "true"}
  {{- end }}
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector: {matchLabels: {fma-ray/borrowed: "true"}}
          # During an upgrade, the new cluster's worker has to fit on the same node as the old one.
          matchLabelKeys: [ray.io/cluster]
  {{- end }}
  containers:
    - {{- include "fma.container" . | nindent 6 }}
  volumes:
    - {name: scratch, emptyDir: {}}
    - {name: home, emptyDir: {}}
    - {name: bootstrap, configMap: {name: {{ $.Release.Name }}-bootstrap}}
    - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: {{ $group.sharedMemory | default "512Mi" | quote }}}}
    {{- if $worker }}
    - name: cache
      {{- include "fma.volumeSource" (list $ "cache" $.Values.cache) | nindent 6 }}
    {{- end }}
    {{- if eq $role "head" }}
    - name: keys
      secret:
        secretName: {{ include "fma.keysSecret" $ | quote }}
        {{- /* KubeRay cleans Redis with a copy of this Pod, after Helm has deleted its own Secret. */}}
        optional: {{ or $.Values.keys.insecure (and (not $.Values.keys.existingSecret) (not (empty $.Values.redis.address))) }}
    - name: state
      {{- include "fma.volumeSource" (list $ "state" (include "fma.state" $ | fromYaml)) | nindent 6 }}
    {{- end }}
    {{- with $group.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
