"""Stages of load, and the experiments made of them."""
