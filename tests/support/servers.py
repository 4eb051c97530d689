"""Looking into a running server, as an operator would."""

import contextlib
import json
import time

from gpucache.client.connecting import open_shards
from gpucache.transport.wire import messages


def operate(server, request):
    with contextlib.closing(open_shards(server.address, server.credentials)) as shards:
        return json.loads(shards.operate(request, messages.Report).json)


def status(server):
    return operate(server, messages.Status())


def eventually(condition, within_s=30):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    give_up_at = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"{condition.__code__} never came true"
        time.sleep(0.02)
    return value
