"""Storing records by column: reading their pickles as trees, finding their shapes, and splitting them."""
