"""Finding and converting what a dataset holds."""
