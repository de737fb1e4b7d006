"""Pacing and token streams. They run in a process of their own, the load worker."""
