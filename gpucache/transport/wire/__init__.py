"""What client and server send each other, as in `docs/protocol.md`. Nothing here does I/O.

- `messages.py` defines every request, reply and notice, and their msgpack form.
- `frames.py` puts a header before a message, and cuts a stream of bytes back into frames.
- `records.py` defines a lane's requests, and encrypts or checksums its records.
- `status.py` gives types to the status report, which travels as JSON in a `Report`.
"""
