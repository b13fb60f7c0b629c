"""Drawing indices when and as torch's loader would, and `ShuffleSampler`."""
