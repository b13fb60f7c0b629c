"""A batch's way from a worker to the consumer: shared blocks, encoding and pinning."""
