"""Moving a batch from a worker to the consumer: shared blocks, encoding and pinning."""
