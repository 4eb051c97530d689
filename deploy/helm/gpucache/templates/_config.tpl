{{/* The members' settings, as JSON. The name and the addresses differ by node, and are flags. */}}
{{- define "gpucache.settings" -}}
{{- $acl := list }}
{{- range list "controller" "operator" }}
{{- $acl = append $acl (dict "identity" . "tenant" "operators" "permissions" (list "operate")) }}
{{- end }}
{{- range .Values.engines }}
{{- $permissions := dig "permissions" (list "read" "write" "invalidate" "map") . }}
{{- $entry := dict "identity" .name "tenant" (.tenant | default "default") "permissions" $permissions }}
{{- if hasKey . "contractNamespaces" }}{{ $_ := set $entry "namespaces" .contractNamespaces }}{{ end }}
{{- $acl = append $acl $entry }}
{{- end }}
{{- $own := dict
  "acl" $acl
  "membership" (include "gpucache.url" .)
  "host_memory" .Values.hostMemory
  "state_dir" "/var/lib/gpucache"
  "credentials" "/etc/gpucache/tls"
  "socket" "/run/gpucache/shared.sock"
  "socket_group" "gpucache"
}}
{{- $settings := deepCopy (.Values.config | default dict) }}
{{- range concat (keys $own | sortAlpha) (list "name" "listen" "metrics") }}
{{- if hasKey $settings . }}
{{- fail (printf "config.%s is set by the chart; take it out, and see values.yaml" .) }}
{{- end }}
{{- end }}
{{- with $settings.cold }}
{{- $_ := merge . (dict "key_file" "/etc/gpucache/cold/cold.key") }}
{{- end }}
{{- toJson (merge $settings $own (dict "log_format" "json")) }}
{{- end }}

{{/* A value as inline TOML. Helm's toToml would write every whole number as a float. */}}
{{- define "gpucache.toml" -}}
{{- $parts := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- $bare := regexMatch "^[A-Za-z0-9_-]+$" $key }}
{{- $parts = append $parts (printf "%s = %s" (ternary $key (toJson $key) $bare) (include "gpucache.toml" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $parts) }}
{{- else if kindIs "slice" . }}
{{- range . }}
{{- $parts = append $parts (include "gpucache.toml" .) }}
{{- end }}
{{- printf "[%s]" (join ", " $parts) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}
