"""Token mixers, one to a file: the parts through which a token sees others."""

from patchkit.engine.layers.mixer import Mixer


class TokenMixer(Mixer):
    """It reads the sequences from `frame.tokens`, starts from `frame.prefix`, and fills `frame.handed_over`."""
