# The Helm chart with its default values, for a cluster without Helm. See docs/kubernetes.md.
# scripts/render_manifest.sh writes this file.
apiVersion: v1
kind: Namespace
metadata:
  name: gpucache
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
# Source: gpucache/templates/controller.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpucache-controller
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
---
# Source: gpucache/templates/members.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpucache-member
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
---
# Source: gpucache/templates/clients.yaml
# The controller fills this in, and renews it.
apiVersion: v1
kind: Secret
metadata:
  name: gpucache-engine
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
---
# Source: gpucache/templates/clients.yaml
# The controller fills this in, and renews it.
apiVersion: v1
kind: Secret
metadata:
  name: gpucache-operator
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
---
# Source: gpucache/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpucache-config
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
data:
  config.toml: |
    credentials = "/etc/gpucache/tls"
    host_memory = "64Gi"
    log_format = "json"
    membership = "kubernetes://gpucache/gpucache"
    socket = "/run/gpucache/shared.sock"
    socket_group = "gpucache"
    state_dir = "/var/lib/gpucache"
    acl = [
      {identity = "controller", permissions = ["operate"], tenant = "operators"},
      {identity = "operator", permissions = ["operate"], tenant = "operators"},
      {identity = "engine", permissions = ["read", "write", "invalidate", "map"], tenant = "default"},
    ]
---
# Source: gpucache/templates/clients.yaml
# The members and the engines read the snapshot, which holds only the members' names and addresses.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpucache-snapshot
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["gpucache"], verbs: [get]}
---
# Source: gpucache/templates/clients.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpucache-credentials
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: ["gpucache-engine","gpucache-operator"], verbs: [get, update]}
---
# Source: gpucache/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpucache-controller
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["gpucache"], verbs: [get, update]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [gpucache-ca, gpucache-cold-key], verbs: [get]}
  # A role cannot limit `create` to a name.
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
---
# Source: gpucache/templates/clients.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpucache-snapshot
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpucache-snapshot}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:gpucache"}
---
# Source: gpucache/templates/clients.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpucache-credentials
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpucache-credentials}
subjects:
  - {kind: ServiceAccount, name: gpucache-controller, namespace: "gpucache"}
---
# Source: gpucache/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpucache-controller
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpucache-controller}
subjects:
  - {kind: ServiceAccount, name: gpucache-controller, namespace: "gpucache"}
---
# Source: gpucache/templates/members.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpucache-member
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
spec:
  selector:
    matchLabels: {gpucache/member-of: "gpucache"}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpucache
        app.kubernetes.io/instance: "gpucache"
        gpucache/member-of: "gpucache"
      annotations:
        # A running server takes a new ACL and new tenants. Any other setting restarts the members.
        gpucache/settings: "6d513c5cf16804c20b819020399899b15d70e1245b65ec0fb4d9061d2d6a671d"
    spec:
      serviceAccountName: gpucache-member
      # A member keeps its node's address through a restart, which therefore needs no new epoch.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      terminationGracePeriodSeconds: 90
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
      - effect: NoSchedule
        operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 7380
        runAsGroup: 7380
        seccompProfile: {type: RuntimeDefault}
      # A Service named gpucache would otherwise set variables that begin with GPUCACHE_.
      enableServiceLinks: false
      initContainers:
        # The kubelet makes the socket's directory as root. Only this step runs as root.
        - name: own-socket
          image: "gpucache:0.1.0"
          imagePullPolicy: IfNotPresent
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
          image: "gpucache:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: [gpucache, kubernetes, make-key, /etc/gpucache/tls, /etc/gpucache/issued, /dev/termination-log]
          resources: *small
          volumeMounts:
            - {name: tls, mountPath: /etc/gpucache/tls}
        - name: await-certificate
          image: "gpucache:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command: [gpucache, kubernetes, await-certificate, /etc/gpucache/tls]
          resources: *small
          volumeMounts:
            - {name: tls, mountPath: /etc/gpucache/tls, readOnly: true}
            - {name: issued, mountPath: /etc/gpucache/issued, readOnly: true}
      containers:
        - name: server
          image: "gpucache:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The brackets suit an IPv4 address as well as an IPv6 one.
          command:
            - gpucache-server
            - --config=/etc/gpucache/config/config.toml
            - --name=$(NODE_NAME)
            - --listen=[$(NODE_IP)]:7380
            - --metrics=[$(NODE_IP)]:7381
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: cache, containerPort: 7380}
            - {name: metrics, containerPort: 7381}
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
          resources:
            limits:
              memory: 69632Mi
            requests:
              cpu: "2"
              memory: 69632Mi
          volumeMounts:
            - {name: config, mountPath: /etc/gpucache/config, readOnly: true}
            - {name: tls, mountPath: /etc/gpucache/tls, readOnly: true}
            - {name: issued, mountPath: /etc/gpucache/issued, readOnly: true}
            - {name: state, mountPath: /var/lib/gpucache}
            - {name: socket, mountPath: /run/gpucache}
      volumes:
        - {name: config, configMap: {name: gpucache-config}}
        - {name: tls, emptyDir: {medium: Memory}}
        - name: issued
          downwardAPI:
            items:
              - {path: tls.crt, fieldRef: {fieldPath: "metadata.annotations['gpucache/certificate']"}}
              - {path: ca.crt, fieldRef: {fieldPath: "metadata.annotations['gpucache/ca']"}}
        - {name: state, emptyDir: {}}
        - {name: socket, hostPath: {path: /run/gpucache/gpucache, type: DirectoryOrCreate}}
---
# Source: gpucache/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpucache-controller
  namespace: "gpucache"
  labels:
    app.kubernetes.io/name: gpucache
    app.kubernetes.io/instance: "gpucache"
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {gpucache/controller-of: "gpucache"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpucache
        app.kubernetes.io/instance: "gpucache"
        gpucache/controller-of: "gpucache"
    spec:
      serviceAccountName: gpucache-controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 7380
        runAsGroup: 7380
        seccompProfile: {type: RuntimeDefault}
      # A Service named gpucache would otherwise set variables that begin with GPUCACHE_.
      enableServiceLinks: false
      containers:
        - name: controller
          image: "gpucache:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          command:
            - gpucache
            - kubernetes
            - control
            - kubernetes://gpucache/gpucache
            - --credentials=$(GPUCACHE_CREDENTIALS)
            - --port=7380
            - --grace=300
            - --client=engine=gpucache/gpucache-engine
            - --client=operator=gpucache/gpucache-operator
          env:
            # With these, a command under `kubectl exec` needs no flags.
            - {name: GPUCACHE_ADDRESS, value: "kubernetes://gpucache/gpucache"}
            - {name: GPUCACHE_CREDENTIALS, value: /var/lib/gpucache/tls}
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpucache}
      volumes:
        - {name: state, emptyDir: {medium: Memory}}
