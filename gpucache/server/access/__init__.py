"""Keeps the server's access rules current. `gpucache.security` has the rules themselves.

`reload` reads the config, the revocations and the server's own certificate (`identity`) when they
change. It then has `sessions` disconnect the clients that lost access. `audit` records denials,
operators' calls and those changes.
"""
