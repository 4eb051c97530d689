"""The CUDA driver and our kernel. Private. Nothing loads CUDA until a device is opened."""
