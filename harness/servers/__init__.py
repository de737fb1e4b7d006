"""Discovering and launching vLLM."""
