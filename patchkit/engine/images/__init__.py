"""Images in a packed pass. The model's own forward runs, and its encoder is asked for each distinct image once.

`pixels` tells the images apart, `batch` finds their tokens, `features` stands in for the encoder, and `form` checks
that a model does no more with an image than that.
"""
