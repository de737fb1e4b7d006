"""Where load workers run and GPUs are read: this machine, or the nodes of a Ray cluster."""
