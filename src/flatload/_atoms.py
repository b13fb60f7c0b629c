"""The values at which every walk over objects ends."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The exact types whose values can't change and hold no other object. A subclass's may do both."""
