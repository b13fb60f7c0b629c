"""Snapshots of workers, and the format of a loader's saved state."""
