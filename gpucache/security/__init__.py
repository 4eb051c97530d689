"""Who a client is and what it may do. The server and the `credentials` command use this package.

Admission runs for every request, and does no I/O.

- `acl.py` defines the ACL's entries and the tenants' limits.
- `hot_security.py` checks a request against those, and against the revocations.

The other files look after certificates. Their calls block, and none of them uses trio.

- `authority.py` is the CA, which signs credentials in memory.
- `revocations.py` defines the stored lists of issued keys and of revocations.
- `state_directory.py` keeps the CA, the credentials and those lists on disk, under locks.
- `credentials.py` builds an operator's tasks on that: list, renew, revoke and rotate.
"""
