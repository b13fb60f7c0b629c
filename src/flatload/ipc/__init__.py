"""Messages and file descriptors between processes. Nothing here imports torch."""
