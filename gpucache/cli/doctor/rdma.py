"""The check of RDMA, which reads between two processes on this machine."""

from gpucache.base.sizes import format_size
from gpucache.cli.doctor.outcome import NotRun
from gpucache.errors import Unavailable
from gpucache.transport.rdma.environment import environment_for
from gpucache.transport.rdma.trial import TRIAL_BYTES, try_transfer


def transfer(is_required: bool, host_bytes: int) -> str:
    try:
        environment = environment_for((), host_bytes)
    except Unavailable as missing:
        if is_required:
            raise
        raise NotRun(str(missing)) from None
    transports = ", ".join(sorted(try_transfer(environment))) or "a transport that UCX did not name"
    return f"NIXL read {format_size(TRIAL_BYTES)} over {transports}"
