"""Keeping the record, from outside the watched processes."""
