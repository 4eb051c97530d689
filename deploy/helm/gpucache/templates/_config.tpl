{{/* The members' settings, as JSON. The name and the addresses differ by node, and are flags. */}}
{{- define "gpucache.settings" -}}
{{- $acl := list }}
{{- range list "controller" "operator" }}
{{- $acl = append $acl (dict "identity" . "tenant" "operators" "permissions" (list "operate")) }}
{{- end }}
{{- /* A running member that refuses its config keeps the old ACL, so these mistakes stop Helm. */}}
{{- $tenants := list "operators" }}
{{- range .Values.engines }}
{{- $hasAll := has "*" (dig "contractNamespaces" (list "*") .) }}
{{- $usual := list "read" "write" "invalidate" }}
{{- $permissions := dig "permissions" (ternary (append $usual "map") $usual $hasAll) . }}
{{- if and (has "map" $permissions) (not (and $hasAll (has "read" $permissions) (has "write" $permissions))) }}
{{- fail (printf "engines: %s has map, which exposes all its tenant's blocks; give it read, write and all contractNamespaces, or take map away" .name) }}
{{- end }}
{{- $entry := dict "identity" .name "tenant" (.tenant | default "default") "permissions" $permissions }}
{{- $tenants = append $tenants $entry.tenant }}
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
{{- range $tenant, $limits := $settings.tenants }}
{{- if not (or (has $tenant $tenants) (kindIs "invalid" $limits)) }}
{{- fail (printf "config.tenants has %s, which is no engine's tenant; take it out, or give it to an engine" $tenant) }}
{{- end }}
{{- end }}
{{- with $settings.cold }}
{{- $_ := merge . (dict "key_file" "/etc/gpucache/cold/cold.key") }}
{{- end }}
{{- toJson (merge $settings $own (dict "log_format" "json")) }}
{{- end }}

{{/* A value as inline TOML. Helm's toToml would write every whole number as a float.
A key whose value is null is left out, as elsewhere in Helm. */}}
{{- define "gpucache.toml" -}}
{{- $parts := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $bare := regexMatch "^[A-Za-z0-9_-]+$" $key }}
{{- $parts = append $parts (printf "%s = %s" (ternary $key (toJson $key) $bare) (include "gpucache.toml" $value)) }}
{{- end }}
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
