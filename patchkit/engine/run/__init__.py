"""Call a model on the passes of a plan."""
