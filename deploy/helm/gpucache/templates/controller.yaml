{{- $name := include "gpucache.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpucache.metadata" (list . "controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpucache.metadata" (list . "controller") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote $name }}], verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-ca, {{ $name }}-cold-key], verbs: [get]}
  # A role cannot limit `create` to a name.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpucache.metadata" (list . "controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpucache.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {gpucache/controller-of: {{ quote $name }}}
  template:
    metadata:
      labels:
        {{- include "gpucache.labels" . | nindent 8 }}
        gpucache/controller-of: {{ quote $name }}
    spec:
      serviceAccountName: {{ $name }}-controller
      {{- with include "gpucache.given" (pick .Values.controller "nodeSelector" "tolerations") }}
      {{- . | nindent 6 }}
      {{- end }}
      {{- include "gpucache.pod" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "gpucache.container" . | nindent 10 }}
          command:
            - gpucache
            - kubernetes
            - control
            - {{ include "gpucache.url" . }}
            - --credentials=$(GPUCACHE_CREDENTIALS)
            - --port={{ .Values.port }}
            - --grace={{ .Values.controller.graceSeconds }}
            {{- if .Values.certManager.issuerRef }}
            - --outside-ca
            {{- end }}
            {{- range $namespace, $secrets := include "gpucache.clients" . | fromJson }}
            {{- range $identity, $secret := $secrets }}
            - --client={{ $identity }}={{ $namespace }}/{{ $secret }}
            {{- end }}
            {{- end }}
          env:
            # With these, a command under `kubectl exec` needs no flags.
            - {name: GPUCACHE_ADDRESS, value: {{ include "gpucache.url" . | quote }}}
            - {name: GPUCACHE_CREDENTIALS, value: /var/lib/gpucache/tls}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpucache}
      volumes:
        - {name: state, emptyDir: {medium: Memory}}
