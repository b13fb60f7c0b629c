"""Inspecting the objects that a program holds: walking them, and saving their RNGs and state."""
