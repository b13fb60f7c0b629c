"""Turning a dataset's records into shared columns, and the proxies that workers read them through."""
