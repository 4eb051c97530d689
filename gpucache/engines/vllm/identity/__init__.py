"""What decides a block's bytes besides vLLM's block hashes.

contract.py derives a rank's contracts, with vLLM's settings from settings.py and the model's config
from hf_config.py. released.py derives those that the first release used.

The rest goes into the keys. weights.py names a worker's weights, and lora.py an adapter's. Both
turn to files.py for what they cannot read. media.py finds the media that a hash does not identify.
"""
