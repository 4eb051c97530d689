# This runs a server on every GPU node, for that node's engines. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpucache
data:
  config.toml: |
    listen = "0.0.0.0:7380"
    metrics = "0.0.0.0:7381"
    log_format = "json"
    host_memory = "64GiB"
    state_dir = "/var/lib/gpucache"
    socket = "/run/gpucache/shared.sock"
    credentials = "/etc/gpucache/tls"

    [[acl]]
    identity = "engine"
    tenant = "default"
    permissions = ["read", "write", "invalidate", "map"]

    [[acl]]
    identity = "operator"
    tenant = "operators"
    permissions = ["operate"]
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: gpucache-server
spec:
  secretName: gpucache-server
  dnsNames: [gpucache]
  usages: [server auth]
  issuerRef: {name: gpucache-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: gpucache-engine
spec:
  secretName: gpucache-engine
  commonName: engine
  usages: [client auth]
  issuerRef: {name: gpucache-ca}
---
apiVersion: v1
kind: Service
metadata:
  name: gpucache
spec:
  selector: {app: gpucache}
  internalTrafficPolicy: Local
  ports:
    - {name: cache, port: 7380}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpucache
spec:
  selector:
    matchLabels: {app: gpucache}
  template:
    metadata:
      labels: {app: gpucache}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      terminationGracePeriodSeconds: 90
      containers:
        - name: gpucache
          image: registry.example.com/gpucache
          command: [gpucache-server, --config, /etc/gpucache/config/config.toml]
          ports:
            - {name: cache, containerPort: 7380}
            - {name: metrics, containerPort: 7381}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources:
            requests: {cpu: "4", memory: 68Gi}
            limits: {memory: 68Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/gpucache/config, readOnly: true}
            - {name: tls, mountPath: /etc/gpucache/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/gpucache}
            - {name: socket, mountPath: /run/gpucache}
      volumes:
        - {name: config, configMap: {name: gpucache}}
        - {name: tls, secret: {secretName: gpucache-server}}
        - {name: state, emptyDir: {}}
        - {name: socket, hostPath: {path: /run/gpucache, type: DirectoryOrCreate}}
