"""All that touches a server, a GPU or the clock."""
