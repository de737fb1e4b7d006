"""The command line, a file a verb. Heavy imports wait until a verb runs."""
