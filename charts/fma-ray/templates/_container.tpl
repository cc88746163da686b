{{/* These helpers build the Ray container of a Pod. */}}

{{/* The container. It takes the same arguments as fma.pod. */}}
{{- define "fma.container" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 }}
{{- $head := eq $role "head" -}}
name: ray
image: {{ $group.image | default (include "fma.image" (list $ "cpu")) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  {{- include "fma.unprivileged" $ | nindent 2 }}
  readOnlyRootFilesystem: true
env: {{- include "fma.env" . | nindent 2 }}
ports:
  - {name: metrics, containerPort: 8080}
  - {name: serve, containerPort: 8000}
  {{- if $head }}
  - {name: gcs-server, containerPort: 6379}
  - {name: dashboard, containerPort: 8265}
  {{- end }}
resources:
  requests: {cpu: {{ quote $group.cpu }}, memory: {{ quote $group.memory }}}
  limits:
    memory: {{ quote $group.memory }}  # budgets.host_memory comes out of this.
    {{- if and $group.gpuCount (not (or $group.borrowed $group.claimTemplate $group.fractional)) }}
    nvidia.com/gpu: {{ quote $group.gpuCount }}
    {{- end }}
  {{- if $group.claimTemplate }}
  claims: [{name: gpus}]
  {{- end }}
{{- $rayIsUp := "{path: /api/healthz, port: 52365}" }}
# A container that fails one of these two probes cannot drain, so it gets no time to.
startupProbe:
  httpGet: {{ $rayIsUp }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 300
  terminationGracePeriodSeconds: 30
livenessProbe:
  httpGet: {{ $rayIsUp }}
  periodSeconds: 10
  timeoutSeconds: 5
  # Only the head's probe fails quickly. The other Pods have to survive while the head restarts.
  failureThreshold: {{ $head | ternary 12 60 }}
  terminationGracePeriodSeconds: 30
{{- if $head }}
# The head's readiness cannot depend on its gateway, because KubeRay deploys the gateway only once
# the head is ready. KubeRay then checks that gateway itself.
readinessProbe: {httpGet: {{ $rayIsUp }}, periodSeconds: 2, timeoutSeconds: 5}
{{- else }}
readinessProbe:
  httpGet: {path: /-/healthz, port: 8000}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 2
{{- end }}
lifecycle:
  preStop:
    exec:
      command:
        - fma
        - prestop
        - --grace-period
        - {{ include "fma.graceSeconds" . | quote }}
        {{- if and $head (not $.Values.redis.address) }}
        - --cluster  # Without Redis the cluster ends with its head, so that one drains every node.
        {{- end }}
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  - {name: home, mountPath: /home/fma}
  - name: bootstrap
    mountPath: /home/fma/ray_bootstrap_config.yaml
    subPath: ray_bootstrap_config.yaml
  - {name: shared-mem, mountPath: /dev/shm}
  {{- if eq $role "worker" }}
  - {name: cache, mountPath: /cache}
  {{- end }}
  {{- if $head }}
  # The kubelet keeps a Secret's files current, unless they are mounted with a subPath.
  - {name: keys, mountPath: /etc/fma-ray/keys, readOnly: true}
  - {name: state, mountPath: /var/lib/fma-ray}
  {{- end }}
  {{- with $group.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* The variables of the Ray container. It takes the same arguments as fma.pod. */}}
{{- define "fma.env" -}}
{{- $ := index . 0 }}{{ $role := index . 1 }}{{ $group := index . 2 -}}
{{ include "fma.noUsageStats" $ }}
- {name: HOME, value: /home/fma}
# An assigned UID has no name in /etc/passwd, and torch asks for one.
- {name: USER, value: fma}
- {name: FMA_DRAIN_SOCKET, value: /tmp/fma-drain.sock}
# SIGTERM follows the drain. Ray would then wait 30 s for actors that never end, and hold the GPUs.
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
# fma-ray runs no Ray tasks, so prestarted worker processes would only take memory.
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_prestart_worker_first_driver, value: "0"}
{{- if eq $role "head" }}
# These turn on Serve's direct ingress, as `fma serve` does, so the gateway itself listens on 8000.
{{ include "fma.serveEnv" $ }}
- {name: FMA_KEYS_DIR, value: /etc/fma-ray/keys}
- {name: FMA_KEYS_INSECURE, value: {{ quote $.Values.keys.insecure }}}
# The volume's top directory belongs to root, so only one below it can be made private.
- {name: FMA_STATE_DIR, value: /var/lib/fma-ray/state}
{{- else if eq $role "worker" }}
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
{{- if $group.fractional }}
- {name: FMA_GPU_SHARE, value: {{ quote $group.gpus }}}
{{- end }}
{{- with $group.env }}{{ toYaml . | nindent 0 }}{{ end }}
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
