"""The recorder, which builds a run's record from outside the watched processes."""
