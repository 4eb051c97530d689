{{- $settings := include "gpucache.settings" . | fromJson -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpucache.metadata" (list . "config") | nindent 2 }}
data:
  config.toml: |
    {{- range $key, $value := omit $settings "acl" }}
    {{- if not (kindIs "invalid" $value) }}
    {{ $key }} = {{ include "gpucache.toml" $value }}
    {{- end }}
    {{- end }}
    acl = [
      {{- range $settings.acl }}
      {{ include "gpucache.toml" . }},
      {{- end }}
    ]
