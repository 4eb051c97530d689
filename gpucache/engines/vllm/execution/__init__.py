"""The connector's part in each of vLLM's workers. The model runner's thread runs all of it.

worker.py runs each step's plan on the KV tensors. step_timer.py times the steps, so that the
scheduler can tell which hits pay.
"""
