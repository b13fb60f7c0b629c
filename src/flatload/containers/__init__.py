"""Packed lists, dicts and sets. Nothing here imports torch."""
