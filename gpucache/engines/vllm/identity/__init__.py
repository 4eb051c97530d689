"""What decides a block's bytes besides vLLM's block hashes.

contract.py derives a rank's contracts, with vLLM's settings from settings.py and the model's config
from hf_config.py. lora.py and weights.py notice changes of weights.
"""
