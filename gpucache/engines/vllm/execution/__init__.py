"""The connector's part in each of vLLM's workers. The model runner's thread runs all of it.

worker.py runs each step's plan on the KV tensors, and calls.py has what the scheduler asks for
between two steps. updates.py notices an update of the weights. step_timer.py times the steps, so
that the scheduler can tell which hits pay.
"""
