"""Looking at a live model: its wrappers and its head, its shards, its modules, and what its forward does."""
