"""What each vLLM process checks before it serves. support.py refuses what cannot be served."""
