"""`patchkit verify`: run a script once for each side, each in its own process, and compare what the runs recorded.

`procedure`, `contract`, `agreement` and `output` are the command's process. `worker` is a run's, and installs the rest.
"""
