"""Enforcing `memory_budget`: how much to prefetch, which worker to replace and how many to start.

`peaks` measures what the workers really add.
"""
