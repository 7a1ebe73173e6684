"""What rewritten training loops call, so that the host gets to the next micro-batch sooner."""
