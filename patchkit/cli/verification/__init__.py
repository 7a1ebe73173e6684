"""`patchkit verify`: run a script once for each side, each in its own process, and compare what the runs recorded.

The command's process runs `procedure`, judges by `contract`, `agreement` and `expectation`, and prints by `output`,
`costs` and `chance`. `worker` is a run's, and installs the rest. `progress` passes from one to the other.
"""
