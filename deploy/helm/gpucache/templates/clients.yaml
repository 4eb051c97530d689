{{- $name := include "gpucache.name" . }}
{{- $clients := include "gpucache.clients" . | fromJson -}}
# The members and the engines read the snapshot, which holds only the members' names and addresses.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpucache.metadata" (list . "snapshot") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpucache.metadata" (list . "snapshot") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-snapshot}
subjects:
  {{- range $namespace, $_ := $clients }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:{{ $namespace }}"}
  {{- end }}
{{- range $namespace, $secrets := $clients }}
{{- range $secrets }}
---
# The controller fills this in, and renews it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ . }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpucache.labels" $ | nindent 4 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-credentials
  namespace: {{ quote $namespace }}
  labels: {{- include "gpucache.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ values $secrets | sortAlpha | toJson }}, verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-credentials
  namespace: {{ quote $namespace }}
  labels: {{- include "gpucache.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-credentials}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
