"""Samples of /metrics and NVML."""
