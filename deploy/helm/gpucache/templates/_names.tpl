{{/* The fleet's name, which begins the name of every object. */}}
{{- define "gpucache.name" -}}
{{- if contains "." .Release.Name }}
{{- fail "a fleet's name cannot have a dot; give the release another" }}
{{- end }}
{{- .Release.Name }}
{{- end }}

{{- define "gpucache.url" -}}
kubernetes://{{ .Release.Namespace }}/{{ include "gpucache.name" . }}
{{- end }}

{{- define "gpucache.labels" -}}
app.kubernetes.io/name: gpucache
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes the root, and its name's end. */}}
{{- define "gpucache.metadata" -}}
{{- $root := first . -}}
name: {{ include "gpucache.name" $root }}-{{ last . }}
namespace: {{ quote $root.Release.Namespace }}
labels:
  {{- include "gpucache.labels" $root | nindent 2 }}
{{- end }}

{{/* The names of the clients' Secrets by namespace and identity, as JSON. */}}
{{- define "gpucache.clients" -}}
{{- $name := include "gpucache.name" . }}
{{- $clients := dict .Release.Namespace (dict "operator" (printf "%s-operator" $name)) }}
{{- $taken := list "ca" "cold-key" "controller" "operator" }}
{{- range .Values.engines }}
{{- if has .name $taken }}
{{- fail (printf "engines: the name %s is taken; give that engine another" .name) }}
{{- end }}
{{- $taken = append $taken .name }}
{{- $secret := dict .name (printf "%s-%s" $name .name) }}
{{- $clients = merge $clients (dict (.namespace | default $.Release.Namespace) $secret) }}
{{- end }}
{{- toJson $clients }}
{{- end }}
