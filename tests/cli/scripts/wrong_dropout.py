"""As a file of rules, it multiplies the dropout of packed attention by DROPOUT_FACTOR."""

import os

from patchkit.kernels.attention import dense

attend = dense.attend


def wrong(*args, dropout, **kwargs):
    return attend(*args, dropout=dropout * float(os.environ["DROPOUT_FACTOR"]), **kwargs)


dense.attend = wrong
