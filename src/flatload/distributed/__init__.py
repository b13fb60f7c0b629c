"""Recognising the ranks of a job, their rendezvous, and `once_per_node`."""
