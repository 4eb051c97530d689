"""What each vLLM process checks before it serves.

support.py refuses the engines that cannot be served, with the help of causality.py and
failure_policy.py. caches.py refuses the kinds of cache that cannot be stored. one_cache.py checks
that all ranks use the same servers, and cautions.py warns of what vLLM changes beside a connector.
"""
