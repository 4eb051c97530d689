"""For tests of programs that use gpucache."""

from typing import TYPE_CHECKING

from gpucache.testing.embedded import EmbeddedServer

if TYPE_CHECKING:
    from gpucache.testing.simulation.host import HostSimulation
else:

    def __getattr__(name: str) -> object:
        """The simulation loads the server's code, which most importers have no use for."""
        if name != "HostSimulation":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpucache.testing.simulation.host import HostSimulation

        return HostSimulation


__all__ = ["EmbeddedServer", "HostSimulation"]
