"""The run folder: its schema, saving and loading."""
