# Prometheus rules. $JOB stands for the label `job` of the fleet's members.
groups:
  - name: gpucache
    rules:
      - alert: GpucacheMemberDown
        expr: up{job="$JOB"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The member {{ $labels.instance }} does not answer Prometheus."}
      - alert: GpucacheNoMembers
        expr: absent(gpucache_ready{job="$JOB"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No member is ready, so every request misses."}
      - alert: GpucacheMemberNotReady
        expr: gpucache_ready{job="$JOB"} == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The member {{ $labels.instance }} is not ready. Its /readyz says why."}
      - alert: GpucachePeersDown
        expr: gpucache_peers_down{job="$JOB"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot reach a member that is still in the fleet."}
      - alert: GpucacheCertificateExpires
        expr: gpucache_certificate_expiry_timestamp_seconds{job="$JOB"} - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.instance }} ends within a week."}
      - alert: GpucacheReloadFailed
        # The series begins at the first failure, in which increase() would see no rise.
        expr: >-
          gpucache_errors_total{job="$JOB",kind=~"reload|credentials|revocations"}
          > (gpucache_errors_total offset 1h or gpucache_errors_total * 0)
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refused a changed file. gpucache status says why."}
      - alert: GpucacheDamagedBlocks
        expr: increase(gpucache_damaged_blocks_total{job="$JOB"}[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Blocks on {{ $labels.instance }} failed their checksums."}
      - alert: GpucacheQuarantineLasts
        expr: gpucache_memory_bytes{job="$JOB",state="quarantined"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "An engine on {{ $labels.instance }} is stuck in a copy."}
      - alert: GpucacheColdTierFailing
        expr: gpucache_cold_failing{job="$JOB"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot use the cold tier's store."}
      - alert: GpucacheColdTierDamaged
        expr: gpucache_cold_damaged{job="$JOB"} == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} found an altered object in the cold tier."}
