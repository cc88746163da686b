{{/*
These helpers read what the cluster has now, mostly for a release that an earlier chart installed.
Under `helm template` they find nothing.
*/}}

{{/* "true" if Helm knows which APIs the cluster serves, as KubeRay's has to be among them. */}}
{{- define "fma.seesCluster" -}}
{{- if .Capabilities.APIVersions.Has "ray.io/v1" }}true{{ end }}
{{- end }}

{{/* The live RayService as YAML, which is empty if there is none. */}}
{{- define "fma.liveRayService" -}}
{{- if include "fma.seesCluster" . }}{{ lookup "ray.io/v1" "RayService" .Release.Namespace .Release.Name | toYaml }}{{ end }}
{{- end }}

{{/* The release's RayClusters, as a YAML list. */}}
{{- define "fma.liveClusters" -}}
{{- $own := list }}
{{- if .Release.IsUpgrade }}
{{- range (lookup "ray.io/v1" "RayCluster" .Release.Namespace "").items }}
{{- if eq (dig "metadata" "labels" "ray.io/originated-from-cr-name" "" .) $.Release.Name }}{{ $own = append $own . }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $own }}
{{- end }}

{{/* "true" if KubeRay owns fields of the RayService's spec, which Helm 4 then refuses to change. */}}
{{- define "fma.operatorOwnsSpec" -}}
{{- range include "fma.liveRayService" . | fromYaml | dig "metadata" "managedFields" list }}
{{- if and (eq .manager "kuberay-operator") (hasKey .fieldsV1 "f:spec") }}true{{ end }}
{{- end }}
{{- end }}

{{/*
How long an old cluster stays after the traffic has left it. Pods with a preStop hook finish their
requests by themselves, so they wait only for the Service's endpoints to change everywhere.
*/}}
{{- define "fma.deletionDelaySeconds" -}}
{{- $seconds := 5 }}
{{- range include "fma.liveClusters" . | fromYamlArray }}
{{- if not (first .spec.headGroupSpec.template.spec.containers).lifecycle }}{{ $seconds = 120 }}{{ end }}
{{- end }}
{{- eq (toString .Values.upgrade.drainSeconds) "auto" | ternary $seconds .Values.upgrade.drainSeconds | int }}
{{- end }}

{{/*
"true" unless KubeRay made the Service, in which case Helm may not take it over. KubeRay would give
such a Service a new type at some later upgrade, but never new annotations, which could make an
internal load balancer public. So this fails if the values differ from it.
*/}}
{{- define "fma.ownsService" -}}
{{- $name := print .Release.Name "-serve-svc" }}
{{- $live := dict }}
{{- if .Release.IsUpgrade }}{{ $live = lookup "v1" "Service" .Release.Namespace $name }}{{ end }}
{{- if or (not $live) (eq (dig "metadata" "labels" "app.kubernetes.io/managed-by" "" $live) "Helm") }}true
{{- else }}
{{- $has := $live.metadata.annotations | default dict }}
{{- $wanted := .Values.service.annotations }}
{{- $differs := ne $live.spec.type .Values.service.type }}
{{- range $key, $value := $wanted }}
{{- if not (and (hasKey $has $key) (eq (get $has $key) $value)) }}{{ $differs = true }}{{ end }}
{{- end }}
{{- if $differs }}
{{- fail (printf "service: differs from the Service %s, which KubeRay made and does not update. Run `kubectl -n %s label service %s app.kubernetes.io/managed-by=Helm`, and upgrade once with --take-ownership. Helm 4 also needs --force-conflicts" $name .Release.Namespace $name) }}
{{- end }}
{{- end }}
{{- end }}

{{/* "true" if the cluster is known to lack KAI Scheduler. */}}
{{- define "fma.lacksKai" -}}
{{- if and (include "fma.seesCluster" .) (not (.Capabilities.APIVersions.Has "scheduling.run.ai/v2alpha2")) }}true{{ end }}
{{- end }}
