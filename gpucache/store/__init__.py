"""Which block lies where, and who holds it. No I/O; segments are ids here. Private."""
