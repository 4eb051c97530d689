"""What the connector tells routers.

keys_file.py writes down how an engine derives its keys, and keys.py derives them from that file in
another program.
"""
