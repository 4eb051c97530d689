"""What decides a block's bytes besides vLLM's block hashes.

contract.py derives a rank's contracts. lora.py and weights.py notice changes of weights.
"""
