"""Recorded traffic: public traces, and logs of one's own."""
