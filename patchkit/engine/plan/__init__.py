"""Which tokens of a batch run, in what layout, and which run backward. docs/internals/planner.md has the reasons."""
