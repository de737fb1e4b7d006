"""What it means: tables in, findings out. No network, clock or GPU."""
