"""Running loaders that other code builds on flatload's engine."""
