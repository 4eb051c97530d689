"""A `kv_connector_module_path` that has an engine run the package in RELEASED_CHECKOUT."""

import importlib
import os
import sys

for name in [each for each in sys.modules if each.partition(".")[0] == "gpucache"]:
    del sys.modules[name]
sys.path.insert(0, os.environ["RELEASED_CHECKOUT"])
_module = importlib.import_module("gpucache.engines.vllm")
assert _module.__file__.startswith(sys.path[0])
GpucacheConnector = _module.GpucacheConnector
