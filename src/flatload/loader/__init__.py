"""Sampling, the worker pool, batch transport, the budget, saved state and direct indexing."""
