"""Channel mixers, one to a file: the parts that treat each token alone."""

from patchkit.engine.layers.mixer import Mixer


class ChannelMixer(Mixer):
    """It reads no more of the frame than its tensors, dtype and tape."""
