"""What the connector tells routers.

events.py publishes KV events for what the node's server holds. chains.py remembers the chains that
the engine has seen and decides what to tell, and blocks.py words that as vLLM does.

keys_file.py writes down how an engine derives its keys, and keys.py derives them from that file in
another program.
"""
