{{- define "gpucache.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the members' pods and the controller's share. 7380 is the image's user and group. */}}
{{- define "gpucache.pod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 7380
  runAsGroup: 7380
  seccompProfile: {type: RuntimeDefault}
# A Service named gpucache would otherwise set variables that begin with GPUCACHE_.
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "gpucache.container" -}}
{{ include "gpucache.image" . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Each entry of a map that is not empty, as YAML. */}}
{{- define "gpucache.given" -}}
{{- $given := dict }}
{{- range $key, $value := . }}
{{- if $value }}{{ $_ := set $given $key $value }}{{ end }}
{{- end }}
{{- if $given }}{{ toYaml $given }}{{ end }}
{{- end }}

{{- define "gpucache.memberResources" -}}
{{- $count := regexFind "^[0-9]+" .Values.hostMemory | atoi }}
{{- $unitMi := get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" .Values.hostMemory) }}
{{- /* GPU tiers have an index of their own in host memory. */}}
{{- $moreMi := ternary 4096 6144 (empty (get (.Values.config | default dict) "gpu_memory")) }}
{{- $memory := printf "%dMi" (add (mul $count $unitMi) $moreMi) }}
{{- $defaults := dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory) }}
{{- toYaml (mergeOverwrite $defaults (.Values.members.resources | default dict)) }}
{{- end }}
