{{/*
These checks fail the install with a message that names the key. They cover what values.schema.json
cannot express, or could report only in unhelpful words.
*/}}

{{- define "fma.check" -}}
{{- $models := include "fma.models" . | fromYaml }}
{{- if not (regexMatch "^[a-z]([a-z0-9-]{0,45}[a-z0-9])?$" .Release.Name) }}
{{- fail "The release's name should be at most 47 lower-case letters, digits and dashes, and start with a letter" }}
{{- end }}
{{- /* Helm would adopt this RayService, report success, and then lose it. */}}
{{- if include "fma.liveRayService" . | fromYaml | dig "metadata" "deletionTimestamp" "" }}
{{- fail (printf "The RayService %s is still being deleted. Wait for that with `kubectl -n %s wait --for=delete rayservice/%[1]s --timeout=20m`" .Release.Name .Release.Namespace) }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "image.repository: is required. No image is published, so build your own as docs/deploy.md describes" }}
{{- end }}
{{- if not (or $models .Values.kubernetes.enabled) }}
{{- fail "models: is required, unless kubernetes.enabled is true" }}
{{- end }}
{{- if and (not .Values.kubernetes.enabled) (omit .Values.kubernetes "enabled" "admissionPolicy") }}
{{- fail "kubernetes.enabled: should be true, or the other keys under kubernetes have no effect" }}
{{- end }}
{{- range $name, $volume := dict "cache" .Values.cache "state" (include "fma.state" . | fromYaml) }}
{{- if and $volume.size $volume.existingClaim }}
{{- fail (printf "%s.size: cannot be used with %s.existingClaim. Remove one of them" $name $name) }}
{{- end }}
{{- end }}
{{- with .Values.state }}
{{- if and .storageClass (not (or .size .existingClaim)) }}
{{- fail "state.size: is required with state.storageClass, or no volume is made" }}
{{- end }}
{{- end }}
{{- if and .Values.redis.existingSecret (not .Values.redis.address) }}
{{- fail "redis.address: is required with redis.existingSecret" }}
{{- end }}
{{- $launchers := (include "fma.settings" . | fromYaml).launchers }}
{{- if and (gt (int $launchers.per_node) 1) (eq (toString ($launchers.gpus | default "all")) "all") }}
{{- fail "launchers.per_node: should be 1 while launchers.gpus is all" }}
{{- end }}
{{- $largestWorker := 1 }}
{{- range $name, $group := include "fma.workers" . | fromYaml }}
{{- include "fma.checkGroup" (list $ (print "workers." $name) $group $launchers) }}
{{- $largestWorker = max $largestWorker $group.gpuCount }}
{{- end }}
{{- $modelsByName := dict }}
{{- range keys $models }}{{ $_ := set $modelsByName . . }}{{ end }}
{{- range $name, $model := $models }}
{{- include "fma.checkModel" (list $name (kindIs "map" $model | ternary $model (dict "model" $model)) $modelsByName $largestWorker) }}
{{- end }}
{{- end }}

{{/* Checks one worker group. It takes the root, the group's key, the group and `launchers`. */}}
{{- define "fma.checkGroup" -}}
{{- $ := index . 0 }}{{ $key := index . 1 }}{{ $group := index . 2 }}{{ $launchers := index . 3 }}
{{- $whole := and $group.gpuCount (eq (float64 $group.gpus) (float64 $group.gpuCount)) }}
{{- if has $key (list "workers.gateway" "workers.headgroup") }}
{{- fail (print $key ": that name is taken by one of the chart's own groups. Choose another") }}
{{- end }}
{{- if and (gt (float64 $group.gpus) 1.0) (not $whole) }}
{{- fail (print $key ".gpus: should be a whole number, or a fraction of one GPU") }}
{{- end }}
{{- if and (or $group.borrowed $group.claimTemplate) (not $whole) }}
{{- fail (print $key ".gpus: should be the whole number of GPUs that each Pod sees") }}
{{- end }}
{{- if not (or $group.gpuCount $launchers.cpu_devices) }}
{{- fail (print $key ".gpus: is 0, so launchers.cpu_devices should be at least 1") }}
{{- end }}
{{- if lt (int $group.maxReplicas) (int $group.replicas) }}
{{- fail (print $key ".maxReplicas: should be at least replicas") }}
{{- end }}
{{- if $group.borrowed }}
{{- if not $.Values.kubernetes.enabled }}{{ fail (print $key ".borrowed: needs kubernetes.enabled") }}{{ end }}
{{- if $.Values.autoscaling.enabled }}
{{- fail (print $key ".borrowed: cannot be used with autoscaling.enabled, because Ray's autoscaler and the bridge would both size the group") }}
{{- end }}
{{- if $group.claimTemplate }}{{ fail (print $key ".borrowed: cannot be used with claimTemplate. Remove one of them") }}{{ end }}
{{- if $group.replicas }}{{ fail (print $key ".replicas: cannot be set, because the bridge gives a borrowed group one Pod for each node") }}{{ end }}
{{- else if gt (int $group.maxReplicas) (int $group.replicas) }}
{{- if not $.Values.autoscaling.enabled }}{{ fail (print $key ".maxReplicas: needs autoscaling.enabled") }}{{ end }}
{{- if not $group.gpuCount }}{{ fail (print $key ".maxReplicas: should equal replicas, because only groups with GPUs are autoscaled") }}{{ end }}
{{- end }}
{{- end }}

{{/*
Checks one model. It takes the model's name, the model, a map from every name so far to its
model (which it adds to), and the GPU count of the largest worker.
*/}}
{{- define "fma.checkModel" -}}
{{- $name := index . 0 }}{{ $model := index . 1 }}{{ $modelsByName := index . 2 }}{{ $largestWorker := index . 3 }}
{{- $key := print "models." $name }}
{{- $presets := $model.presets | default dict }}
{{- $names := dict "aliases" ($model.aliases | default list) "adapters" ($model.adapters | default dict | keys) "presets" (keys $presets) }}
{{- range $kind, $ofKind := $names }}
{{- range toStrings $ofKind }}
{{- if hasKey $modelsByName . }}
{{- fail (printf "%s.%s: %s is already a name of the model %s" $key $kind . (get $modelsByName .)) }}
{{- end }}
{{- $_ := set $modelsByName . $name }}
{{- end }}
{{- end }}
{{- range $preset, $fields := $presets }}
{{- if hasKey ($fields | default dict) "false" }}
{{- fail (printf "%s.presets.%s: Helm reads the key n as false. Write it in quotes" $key $preset) }}
{{- end }}
{{- end }}
{{- with $model.replicas }}
{{- if and .max (lt (int .max) (int .min)) }}{{ fail (print $key ".replicas.max: should be at least min") }}{{ end }}
{{- end }}
{{- if and (regexMatch "^[0-9]+$" (toString $model.gpu)) (gt (int $model.gpu) $largestWorker) }}
{{- fail (printf "%s.gpu: no worker has that many GPUs, and an engine cannot span workers" $key) }}
{{- end }}
{{- $args := join "\n" ($model.args | default list) }}
{{- if and (kindIs "string" $model.args) (regexMatch "^([^'\"\\n]*\\s)?#.*\\s--.*$" (trim $args)) }}
{{- fail (print $key ".args: has flags after a # on its one line. Write `args: |`, since `>` joins a comment to the lines below it") }}
{{- end }}
{{- /* Comments are stripped from the args before the remaining checks. */}}
{{- $args = regexReplaceAll "(?m)^([^'\"\\n]*?)(^|\\s)#.*" $args "${1}" }}
{{- $texts := print $args " " (omit $model "args" "command" | toJson) | replace "$${" "" }}
{{- if $model.command }}
{{- $args = print (regexReplaceAll "(?m)^([^'\"\\n]*?)(^|\\s)#.*" (join "\n" $model.command) "${1}") "\n" $args }}
{{- if not (contains "${PORT}" $args) }}
{{- fail (print $key ".command: should hold ${PORT}. fma-ray chooses the port, so write a flag like --port ${PORT}") }}
{{- end }}
{{- if and (contains "${MODEL}" $args) (not $model.model) }}
{{- fail (print $key ".model: is required, because the command uses ${MODEL}") }}
{{- end }}
{{- $texts = print $args $texts | replace "$${" "" | replace "${PORT}" "" | replace "${MODEL}" "" }}
{{- end }}
{{- with regexFind "\\$\\{\\w+\\}" $texts }}
{{- fail (printf "%s: holds %s, but Helm's values have no variables. Write the value, or set it in a worker group's env, which engines inherit" $key .) }}
{{- end }}
{{- $flags := regexFindAll "(^|\\s)--[\\w-]+" (replace "_" "-" $args) -1 | join " " | splitList "--" }}
{{- range rest $flags }}
{{- $flag := print "--" (trim .) }}
{{- if eq $flag "--hf-token" }}
{{- fail (print $key ".args: would show the token in the RayService. Use huggingFace.existingSecret") }}
{{- end }}
{{- if and (not $model.command) (has ($model.engine | default "auto") (list "auto" "vllm")) (has $flag (include "fma.ownedFlags" . | splitList " ")) }}
{{- fail (printf "%s.args: cannot hold %s, which fma-ray manages" $key $flag) }}
{{- end }}
{{- end }}
{{- range keys ($model.env | default dict) }}
{{- if has . (list "HF_TOKEN" "HUGGING_FACE_HUB_TOKEN") }}
{{- fail (printf "%s.env.%s: would show in the RayService. Use huggingFace.existingSecret" $key .) }}
{{- end }}
{{- if has . (include "fma.ownedVariables" . | splitList " ") }}
{{- fail (printf "%s.env.%s: is set by fma-ray, and cannot be overridden" $key .) }}
{{- end }}
{{- end }}
{{- end }}
