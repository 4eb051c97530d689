"""What an operator sees of a running server.

`status` and `tenant_status` describe the store for the status report, which the daemon completes.
`metrics` turns that report into Prometheus metrics, and `http` serves them with the health checks.
"""
