"""The commands that run a user's script. Importing them imports no torch."""
