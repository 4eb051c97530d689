"""The vllm integration."""

from typing import TYPE_CHECKING

from gpucache.base.exports import lazy_exports

if TYPE_CHECKING:
    from gpucache.engines.vllm.connector import GpucacheConnector
else:
    __getattr__ = lazy_exports(__name__, GpucacheConnector="connector")

__all__ = ["GpucacheConnector"]
