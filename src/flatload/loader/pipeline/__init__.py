"""The plans, which say what task comes next, and the pipeline that joins a plan to an executor."""
