"""What an operator sees of a running server.

`status`, `tenant_status` and `sizing` describe the store for the status report, which the daemon
completes. `metrics` turns that report into Prometheus metrics, and `http` serves them with the
health checks.
"""
