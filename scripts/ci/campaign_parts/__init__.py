"""The parts of `scripts/ci/campaign.py`.

`rig` starts S3, the shards and the clients. `processes` wraps each shard and client so that it can
be killed or stopped, and `relay` stands before each server so that its connections can be cut or
stalled. `faults` uses both to inject one fault at a time.

A shard's process runs `tethered_server`. A client's process runs `engine`, which makes the calls of
`workload` and reports what it saw. All findings are gathered in `records.Evidence`, from which
`judges` decides whether the campaign has failed.
"""
