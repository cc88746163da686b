{{/* These helpers build the Pod templates of the Ray cluster. */}}

{{/* A container's security context, which meets the "restricted" Pod Security Standard. */}}
{{- define "fma.unprivileged" -}}
runAsNonRoot: true
runAsUser: 1000
runAsGroup: 1000
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "fma.pullSecrets" -}}
{{- range .Values.image.pullSecrets }}
- name: {{ quote . }}
{{- else }} []
{{- end }}
{{- end }}

{{/*
Turns off Ray's usage statistics. A head from `ray start` sends a report even to say that they are
off, so the URL is set to something that is not an address.
*/}}
{{- define "fma.noUsageStats" -}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: nowhere}
{{- end }}

{{/*
A Ray Pod's template, with the user's labels, annotations and podSpec merged in. It takes the root,
a role (head, gateway or worker) and that group's values.
*/}}
{{- define "fma.pod" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 }}
{{- $pod := include "fma.basePod" . | fromYaml }}
{{- if $pod.Error }}{{ fail $pod.Error }}{{ end }}
{{- $_ := set $pod.metadata "labels" (merge $pod.metadata.labels ($group.labels | default dict)) }}
{{- $_ := set $pod.metadata "annotations" (merge $pod.metadata.annotations ($group.annotations | default dict)) }}
{{- $_ := set $pod "spec" (mergeOverwrite $pod.spec (deepCopy ($group.podSpec | default dict))) }}
{{- if eq $role "head" }}{{ include "fma.keepHeadsTogether" (list $ $pod) }}{{ end }}
{{- toYaml $pod }}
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
{{- $fraction := and $group.gpuCount (lt (float64 $group.gpus) 1.0) }}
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
    {{- $fixed := list $group.replicas $group.maxReplicas (pick ($group.podSpec | default dict) "tolerations" "schedulingGates") }}
    {{- if eq $role "head" }}{{ $fixed = append $fixed (include "fma.settings" $) }}{{ end }}
    fma-ray/settings: {{ toJson $fixed | sha256sum | trunc 16 | quote }}
    {{- if $fraction }}
    gpu-fraction: {{ quote $group.gpus }}
    {{- end }}
spec:
  {{- if eq $role "head" }}
  serviceAccountName: {{ $.Release.Name }}
  automountServiceAccountToken: {{ or $.Values.kubernetes.enabled $.Values.autoscaling.enabled false }}
  {{- else }}
  automountServiceAccountToken: false
  {{- end }}
  # With service links, a Service named fma or ray would set FMA_* or RAY_* variables.
  enableServiceLinks: false
  imagePullSecrets: {{- include "fma.pullSecrets" $ | indent 4 }}
  securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
  {{- if $worker }}
  # KubeRay's Service sends requests to every Ready worker, but this one has no gateway. Nothing
  # ever sets this condition, so the Pod is never Ready, on purpose.
  readinessGates: [{conditionType: fma-ray/gateway}]
  {{- end }}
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
  {{- if $fraction }}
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
    - name: ray
      image: {{ $group.image | default (include "fma.image" (list $ "cpu")) | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      securityContext:
        {{- include "fma.unprivileged" $ | nindent 8 }}
        readOnlyRootFilesystem: true
      env: {{- include "fma.env" . | nindent 8 }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if not $worker }}
        - {name: serve, containerPort: 8000}
        {{- end }}
        {{- if eq $role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      resources:
        requests: {cpu: {{ quote $group.cpu }}, memory: {{ quote $group.memory }}}
        limits:
          memory: {{ quote $group.memory }}  # budgets.host_memory comes out of this.
          {{- if and $group.gpuCount (not (or $group.borrowed $group.claimTemplate $fraction)) }}
          nvidia.com/gpu: {{ quote $group.gpuCount }}
          {{- end }}
        {{- if $group.claimTemplate }}
        claims: [{name: gpus}]
        {{- end }}
      {{- $rayIsUp := "{path: /api/healthz, port: 52365}" }}
      startupProbe: {httpGet: {{ $rayIsUp }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 300}
      # Only the head's probe fails quickly. The other Pods have to survive while the head restarts.
      livenessProbe:
        httpGet: {{ $rayIsUp }}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: {{ eq $role "head" | ternary 12 60 }}
      # The head's readiness cannot depend on its gateway, because KubeRay deploys the gateway only
      # once the head is ready. KubeRay then checks that gateway itself.
      readinessProbe:
        httpGet: {{ eq $role "gateway" | ternary "{path: /-/healthz, port: 8000}" $rayIsUp }}
        periodSeconds: 2
        timeoutSeconds: 5
      {{- if eq $role "gateway" }}
      # The delay lets the Pod leave the Service, and lets its requests finish.
      lifecycle: {preStop: {sleep: {seconds: 20}}}
      {{- end }}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: home, mountPath: /home/fma}
        - name: bootstrap
          mountPath: /home/fma/ray_bootstrap_config.yaml
          subPath: ray_bootstrap_config.yaml
        - {name: shared-mem, mountPath: /dev/shm}
        {{- if $worker }}
        - {name: cache, mountPath: /cache}
        {{- end }}
        {{- if eq $role "head" }}
        # The kubelet keeps a Secret's files current, unless they are mounted with a subPath.
        - {name: keys, mountPath: /etc/fma-ray/keys, readOnly: true}
        - {name: state, mountPath: /var/lib/fma-ray}
        {{- end }}
        {{- with $group.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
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
      secret: {secretName: {{ include "fma.keysSecret" $ | quote }}, optional: {{ $.Values.keys.insecure }}}
    - name: state
      {{- include "fma.volumeSource" (list $ "state" (include "fma.state" $ | fromYaml)) | nindent 6 }}
    {{- end }}
    {{- with $group.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* The variables of the Ray container. It takes the same arguments as fma.pod. */}}
{{- define "fma.env" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 -}}
{{ include "fma.noUsageStats" $ }}
- {name: HOME, value: /home/fma}
# fma-ray runs no Ray tasks, so prestarted worker processes would only take memory.
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_prestart_worker_first_driver, value: "0"}
{{- if ne $role "worker" }}
# These turn on Serve's direct ingress, as `fma serve` does, so the gateway itself listens on 8000.
{{ include "fma.serveEnv" $ }}
{{- if eq $role "head" }}
- {name: FMA_KEYS_DIR, value: /etc/fma-ray/keys}
- {name: FMA_KEYS_INSECURE, value: {{ quote $.Values.keys.insecure }}}
# The volume's top directory belongs to root, so only one below it can be made private.
- {name: FMA_STATE_DIR, value: /var/lib/fma-ray/state}
{{- end }}
{{- else }}
- {name: FMA_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
- {name: HF_HOME, value: /cache/huggingface}
- {name: VLLM_CACHE_ROOT, value: /cache/vllm}
{{- with $.Values.huggingFace.existingSecret }}
- {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
{{- end }}
{{- if $group.borrowed }}
- {name: FMA_BORROWED_GPUS, value: "true"}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
{{- end }}
{{- if and $group.gpuCount (lt (float64 $group.gpus) 1.0) }}
- {name: FMA_GPU_SHARE, value: {{ quote $group.gpus }}}
{{- end }}
{{- with $group.env }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}
{{- end }}
