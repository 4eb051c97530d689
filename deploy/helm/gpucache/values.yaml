# docs/kubernetes.md explains these.

image:
  # Build it from deploy/Dockerfile.
  repository: gpucache
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Room for blocks on each node, in Mi, Gi or Ti.
hostMemory: 64Gi
# The members listen on their nodes' own addresses.
port: 7380
metricsPort: 7381

# Each engine gets an entry in the ACL, and the Secret RELEASE-NAME. It may also have the `namespace`
# of its pods, a `tenant`, `permissions` and `contractNamespaces`.
engines:
  - name: engine

# Any other setting of the server, such as `tenants`, `cold` or `gpu_memory`.
config: {}

members:
  # The default is nvidia.com/gpu.present: "true".
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {operator: Exists, effect: NoSchedule}
  # The memory's request and limit default to hostMemory plus 4Gi, or 6Gi with config.gpu_memory.
  resources:
    requests: {cpu: "2"}
  # How many restart at once in an upgrade.
  maxUnavailable: 1
  priorityClassName: ""
  runtimeClassName: ""
  # These give a cold tier its credentials or its directory.
  serviceAccountAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []

controller:
  # How long a member may be absent before it is removed from the fleet.
  graceSeconds: 300
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}

certManager:
  # With an issuer, such as {name: company, kind: ClusterIssuer}, cert-manager makes the fleet's CA.
  # Without one, the controller does.
  issuerRef: {}

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard, for Grafana's sidecar.
  dashboard: false
  # Added to all three, for whatever selects them.
  labels: {}
