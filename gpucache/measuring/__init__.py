"""What `gpucache bench` measures. Engine and server are always separate processes."""
