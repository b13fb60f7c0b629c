"""Reading samples from a dataset and collating them into a batch."""
