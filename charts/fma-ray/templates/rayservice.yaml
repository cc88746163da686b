{{- include "fma.check" . }}
{{- $workers := include "fma.workers" . | fromYaml }}
{{- $config := set (include "fma.settings" . | fromYaml) "models" (include "fma.models" . | fromYaml) }}
{{- $expectedWorkers := dict }}
{{- $workersToAwait := 0 }}
{{- range $name, $group := $workers }}
{{- if not $group.borrowed }}{{ $_ := set $expectedWorkers $name (int $group.replicas) }}{{ end }}
{{- if eq $.Values.upgrade.strategy "overlap" }}{{ $workersToAwait = add $workersToAwait $group.replicas }}{{ end }}
{{- end }}
{{- /* Ray's object store is kept small, because no request or response passes through it. */}}
{{- $startParams := dict "object-store-memory" "200000000" "num-cpus" "0" "num-gpus" "0" }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "fma.metadata" (list . .Release.Name) | nindent 2 }}
  # KubeRay would add this by writing the whole object, and so come to own the lists in its spec.
  # Helm 4 could then never change them.
  finalizers: [ray.io/rayservice-finalizer]
  {{- if .Values.redis.address }}
  # KubeRay gives up cleaning Redis this long after it deletes a cluster. Its default of 300 s could
  # be over before the head has drained.
  annotations:
    ray.io/gcs-ft-deletion-timeout: {{ include "fma.graceSeconds" (list . "head" .Values.head) | add 300 | quote }}
  {{- end }}
spec:
  serveConfigV2: |
    # Serve insists on a proxy, which leads to the same gateway. No Service names its port.
    http_options: {host: 0.0.0.0, port: 8002}
    applications:
      - name: fma
        import_path: actors.app:build
        args: {gateway_host: 0.0.0.0, keys_from_secret: true, insecure: {{ .Values.keys.insecure }}}
        deployments:
          # This is the head's gateway. The controller starts those of the other Pods.
          - name: gateway
            num_replicas: 1
            max_replicas_per_node: 1
            ray_actor_options:
              num_cpus: 0
              label_selector: {fma-ray/gateway: "true"}
          - name: models
            user_config:
              # This makes each upgrade try a refused change again.
              attempt: {{ add .Release.Revision (.Values.upgrade.attempt | default 0) }}
              expected_workers: {{ toJson $expectedWorkers }}
              await_workers: {{ $workersToAwait }}
              config: {{ include "fma.exactYaml" $config | quote }}
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: {{ include "fma.deletionDelaySeconds" . }}
  # At each change of cluster, KubeRay copies this spec over that of the Service in service.yaml.
  serveService:
    metadata:
      name: {{ .Release.Name }}-serve-svc
      {{- /* Server-side apply turns a map that becomes empty into null, which the CRD refuses. */}}
      {{- with .Values.service.annotations }}
      annotations: {{ toJson . }}
      {{- end }}
      {{- if include "fma.ownsService" . }}
      labels: {app.kubernetes.io/managed-by: Helm}  # In case KubeRay has to make it again.
      {{- end }}
    spec: {{- include "fma.serviceSpec" . | nindent 6 }}
  rayClusterConfig:
    rayVersion: {{ index .Chart.Annotations "fma-ray/ray-version" | quote }}
    authOptions: {mode: token}
    {{- if .Values.autoscaling.enabled }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2  # Only `ray up` makes this the default.
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- include "fma.unprivileged" . | nindent 8 }}
      env: {{- include "fma.noUsageStats" . | nindent 8 }}
      {{- with include "fma.section" (list . "autoscaler") | fromYaml }}
      resources:
        requests: {cpu: {{ quote .cpu }}, memory: {{ quote .memory }}}
        limits: {memory: {{ quote .memory }}}
      {{- end }}
      # KubeRay never restarts this container, and without it the head is not Ready.
      args:
        - |
          trap 'exit 0' TERM
          while true; do
            { $KUBERAY_GEN_AUTOSCALER_START_CMD; sleep 2; } & wait
          done
    {{- end }}
    {{- if .Values.redis.address }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote .Values.redis.address }}
      {{- with .Values.redis.existingSecret }}
      redisPassword: {valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
      {{- end }}
    {{- end }}
    # The head and the gateways declare no CPUs to Ray. So they get no CPU slot, and run no model.
    headGroupSpec:
      labels: {fma-ray/gateway: "true"}
      rayStartParams: {{ merge (dict "dashboard-host" "0.0.0.0") $startParams | toJson }}
      template: {{- include "fma.pod" (list . "head" .Values.head) | nindent 8 }}
    workerGroupSpecs:
      {{- range $name, $group := $workers }}
      - groupName: {{ quote $name }}
        replicas: {{ int $group.replicas }}
        minReplicas: {{ int $group.replicas }}
        maxReplicas: {{ int $group.maxReplicas }}
        labels: {fma-ray/gateway-port: "8000"}
        rayStartParams: {{ merge (dict "num-cpus" (ceil $group.cpu | toString) "num-gpus" (toString $group.gpuCount)) $startParams | toJson }}
        template: {{- include "fma.pod" (list $ "worker" $group) | nindent 10 }}
      {{- end }}
      {{- with sub .Values.gateway.replicas 1 }}
      - groupName: gateway
        replicas: {{ . }}
        minReplicas: {{ . }}
        maxReplicas: {{ . }}
        labels: {fma-ray/gateway-port: "8000"}
        rayStartParams: {{ toJson $startParams }}
        template: {{- include "fma.pod" (list $ "gateway" $.Values.gateway) | nindent 10 }}
      {{- end }}
