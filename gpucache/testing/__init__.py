"""For tests of programs that use gpucache.

`embedded` starts a real server in a child process, whose program is `_child`, and `_members` starts
one as a member of a fleet. `simulation` runs the real client and the server's request handling
under a seeded clock and network, with faults.
"""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports
from gpucache.testing.embedded import EmbeddedServer

if TYPE_CHECKING:
    from gpucache.testing.simulation.host import HostSimulation
else:  # The simulation loads the server's code, which most importers have no use for.
    __getattr__ = lazy_exports(__name__, HostSimulation="simulation.host")


__all__ = ["EmbeddedServer", "HostSimulation"]
