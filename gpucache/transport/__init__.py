"""Messages, TLS and the two data paths. Private."""
