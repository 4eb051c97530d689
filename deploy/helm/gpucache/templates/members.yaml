{{- $name := include "gpucache.name" . }}
{{- $members := .Values.members }}
{{- if eq (int .Values.port) (int .Values.metricsPort) }}
{{- fail "port and metricsPort are the same; give one of them another number" }}
{{- end }}
{{- $settings := include "gpucache.settings" . | fromJson -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpucache.metadata" (list . "member") | nindent 2 }}
  {{- with $members.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpucache.metadata" (list . "member") | nindent 2 }}
spec:
  selector:
    matchLabels: {gpucache/member-of: {{ quote $name }}}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson $members.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "gpucache.labels" . | nindent 8 }}
        gpucache/member-of: {{ quote $name }}
      annotations:
        # A running server takes a new ACL and new tenants. Any other setting restarts the members.
        gpucache/settings: {{ omit $settings "acl" "tenants" | toJson | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}-member
      # A member keeps its node's address through a restart, which therefore needs no new epoch.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 90
      nodeSelector: {{- $members.nodeSelector | default (dict "nvidia.com/gpu.present" "true") | toYaml | nindent 8 }}
      {{- with include "gpucache.given" (pick $members "affinity" "tolerations" "priorityClassName" "runtimeClassName") }}
      {{- . | nindent 6 }}
      {{- end }}
      {{- include "gpucache.pod" . | nindent 6 }}
      initContainers:
        # The kubelet makes the socket's directory as root. Only this step runs as root.
        - name: own-socket
          {{- include "gpucache.image" . | nindent 10 }}
          command: [chown, "7380:7380", /run/gpucache]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources: &small
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/gpucache}
        # The controller reads the public key from the pod's status, and annotates the pod with its
        # certificate.
        - name: make-key
          {{- include "gpucache.container" . | nindent 10 }}
          command: [gpucache, kubernetes, make-key, /etc/gpucache/tls, /etc/gpucache/issued, /dev/termination-log]
          resources: *small
          volumeMounts:
            - {name: tls, mountPath: /etc/gpucache/tls}
        - name: await-certificate
          {{- include "gpucache.container" . | nindent 10 }}
          command: [gpucache, kubernetes, await-certificate, /etc/gpucache/tls]
          resources: *small
          volumeMounts:
            - {name: tls, mountPath: /etc/gpucache/tls, readOnly: true}
            - {name: issued, mountPath: /etc/gpucache/issued, readOnly: true}
      containers:
        - name: server
          {{- include "gpucache.container" . | nindent 10 }}
          # The brackets suit an IPv4 address as well as an IPv6 one.
          command:
            - gpucache-server
            - --config=/etc/gpucache/config/config.toml
            - --name=$(NODE_NAME)
            - --listen=[$(NODE_IP)]:{{ .Values.port }}
            - --metrics=[$(NODE_IP)]:{{ .Values.metricsPort }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            {{- if $settings.gpu_memory }}
            # A device plugin gives a GPU to one pod alone, so the server requests none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
            {{- with $members.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $members.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: cache, containerPort: {{ .Values.port }}}
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- include "gpucache.memberResources" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpucache/config, readOnly: true}
            - {name: tls, mountPath: /etc/gpucache/tls, readOnly: true}
            - {name: issued, mountPath: /etc/gpucache/issued, readOnly: true}
            - {name: state, mountPath: /var/lib/gpucache}
            - {name: socket, mountPath: /run/gpucache}
            {{- if $settings.cold }}
            - {name: cold-key, mountPath: /etc/gpucache/cold, readOnly: true}
            {{- end }}
            {{- with $members.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-config}}
        - {name: tls, emptyDir: {medium: Memory}}
        - name: issued
          downwardAPI:
            items:
              - {path: tls.crt, fieldRef: {fieldPath: "metadata.annotations['gpucache/certificate']"}}
              - {path: ca.crt, fieldRef: {fieldPath: "metadata.annotations['gpucache/ca']"}}
        - {name: state, emptyDir: {}}
        - {name: socket, hostPath: {path: /run/gpucache/{{ $name }}, type: DirectoryOrCreate}}
        {{- if $settings.cold }}
        - {name: cold-key, secret: {secretName: {{ $name }}-cold-key}}
        {{- end }}
        {{- with $members.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
