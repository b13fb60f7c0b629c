"""Putting the engine under loaders that other code builds."""
