{{- $name := include "gpucache.name" . }}
{{- $job := printf "%s/%s" .Release.Namespace $name }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpucache.metadata" (list . "member") | nindent 2 }}
    {{- include "gpucache.given" $monitoring.labels | nindent 4 }}
spec:
  selector:
    matchLabels: {gpucache/member-of: {{ quote $name }}}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if $monitoring.alerts }}
{{- if not $monitoring.podMonitor }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, whose label `job` the rules select" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpucache.metadata" (list . "alerts") | nindent 2 }}
    {{- include "gpucache.given" $monitoring.labels | nindent 4 }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "$JOB" $job | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpucache.metadata" (list . "dashboard") | nindent 2 }}
    {{- merge (deepCopy ($monitoring.labels | default dict)) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  gpucache.json: {{ .Files.Get "grafana.json" | toJson }}
{{- end }}
