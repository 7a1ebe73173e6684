"""What patchkit knows of a live model. It knows transformers and PEFT, not TRL. docs/own-code.md has the reasons.

`description` holds it all, and `fingerprint` says when that is out of date. `origins` tells known code from foreign,
`reach` finds the code that a pass would run or bypass, `hooks` finds what is attached, and `scope` says what each can
see. Probes run on a `twin`. A pass changes the model itself only through `overrides`, which no other thread sees.
"""
