{{- include "fma.check" . }}
{{- $workers := include "fma.workers" . | fromYaml }}
{{- $config := set (include "fma.settings" . | fromYaml) "models" (include "fma.models" . | fromYaml) }}
{{- $workersToAwait := 0 }}
{{- if eq .Values.upgrade.strategy "overlap" }}
{{- range $workers }}{{ $workersToAwait = add $workersToAwait .replicas }}{{ end }}
{{- end }}
{{- /* Ray's object store is kept small, because no request or response passes through it. */}}
{{- $startParams := dict "object-store-memory" "200000000" "num-cpus" "0" "num-gpus" "0" }}
apiVersion: ray.io/v1
kind: RayService
metadata: {{- include "fma.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  serveConfigV2: |
    # Serve insists on a proxy, which leads to the same gateway. No Service names its port.
    http_options: {host: 0.0.0.0, port: 8002}
    applications:
      - name: fma
        import_path: actors.app:build
        args: {keys_from_secret: true, insecure: {{ .Values.keys.insecure }}}
        deployments:
          - name: gateway
            num_replicas: {{ int .Values.gateway.replicas }}
            max_replicas_per_node: 1
            ray_actor_options:
              num_cpus: 0
              label_selector: {fma-ray/gateway: "true"}
          - name: models
            user_config:
              attempt: {{ .Release.Revision }}  # So that each upgrade tries a refused change again.
              await_workers: {{ $workersToAwait }}
              config: {{ toYaml $config | quote }}
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: {{ int .Values.upgrade.drainSeconds }}
  serveService:
    metadata:
      name: {{ .Release.Name }}-serve-svc
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports: [{name: serve, port: 8000}]
  rayClusterConfig:
    rayVersion: {{ index .Chart.Annotations "fma-ray/ray-version" | quote }}
    authOptions: {mode: token}
    {{- if .Values.autoscaling.enabled }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- include "fma.unprivileged" . | nindent 8 }}
      env: {{- include "fma.noUsageStats" . | nindent 8 }}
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
        rayStartParams: {{ merge (dict "num-cpus" (ceil $group.cpu | toString) "num-gpus" (toString $group.gpuCount)) $startParams | toJson }}
        template: {{- include "fma.pod" (list $ "worker" $group) | nindent 10 }}
      {{- end }}
      {{- with sub .Values.gateway.replicas 1 }}
      - groupName: gateway
        replicas: {{ . }}
        minReplicas: {{ . }}
        maxReplicas: {{ . }}
        labels: {fma-ray/gateway: "true"}
        rayStartParams: {{ toJson $startParams }}
        template: {{- include "fma.pod" (list $ "gateway" $.Values.gateway) | nindent 10 }}
      {{- end }}
