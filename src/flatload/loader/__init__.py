"""`DataLoader` and its engine: sampling, fetching, workers, batch transport, the budget and saved state."""
