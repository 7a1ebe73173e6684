"""The commands. Importing them imports no torch."""
