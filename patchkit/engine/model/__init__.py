"""The form of a known model: its wrappers and head, and what a probe learns from running a twin of it."""
