"""Changing a running ServerProcess's config, and reading what it made of that."""

import json
import signal

from tests.support.servers import eventually, status


def reload(server, config):
    """Makes the server reload this config, and returns the security part of its status."""
    before = status(server)["security"]["reloads"]
    server.log.with_name("config.toml").write_text(config)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: status(server)["security"]["reloads"] > before)
    return status(server)["security"]


def audited(path, **fields):
    """Returns the audit log's complete records that have these fields."""
    records = map(json.loads, path.read_text().split("\n")[:-1])
    return [each for each in records if fields.items() <= each.items()]
