"""A module for each family of causes, which turns a record into its findings."""
