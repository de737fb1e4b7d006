"""What queueing theory predicts."""
