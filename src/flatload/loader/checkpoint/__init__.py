"""Snapshots of workers and samplers, checking a restore, and the format of a loader's saved state."""
