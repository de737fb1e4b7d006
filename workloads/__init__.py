"""What is sent: lengths, arrivals and prompts."""
