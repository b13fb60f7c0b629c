"""Looking at the objects that a program holds: one walk over them, and their random generators."""
