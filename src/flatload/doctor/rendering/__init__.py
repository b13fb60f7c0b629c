"""Showing a report. Names and values from the watched program are always written as text."""
