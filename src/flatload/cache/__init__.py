"""A cache of decoded values that processes share, under one limit."""
