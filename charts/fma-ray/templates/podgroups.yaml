{{- range $name, $group := include "fma.workers" . | fromYaml }}
{{- if and $group.fractional (not (include "fma.lacksKai" $)) }}
{{- $labels := $group.labels | default dict }}
---
# KAI Scheduler would make one gang of the whole RayService, and wait forever for the Pods of other
# schedulers to join it. In this PodGroup, each worker of any of the release's clusters starts alone.
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ merge (include "fma.labels" $ | fromYaml) (pick $labels "kai.scheduler/node-pool") | toJson }}
spec:
  minMember: 1
  queue: {{ get $labels "kai.scheduler/queue" | default "default-queue" | quote }}
  # `train` is KAI's default for Ray. `inference` is never preempted, but needs a quota in the queue.
  priorityClassName: {{ $labels.priorityClassName | default (dig "podSpec" "priorityClassName" "train" $group) | quote }}
  {{- with get $labels "kai.scheduler/preemptibility" }}
  preemptibility: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
