"""Figures measured from a run's tables."""
