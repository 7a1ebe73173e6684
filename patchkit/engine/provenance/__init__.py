"""Which of a live model's code is known, and which is foreign.

`description` holds it all, and `fingerprint` says when that is out of date. `origins` judges one function, `reach`
finds the code that a pass would run or bypass, `hooks` finds what is attached, and `scope` says what each can see.
`hub` knows the kernels that transformers loads by itself.
"""
