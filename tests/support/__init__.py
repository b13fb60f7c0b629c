"""What the test modules have in common."""
