"""`share()`: replacing the containers that a dataset holds with read-only shared ones."""
