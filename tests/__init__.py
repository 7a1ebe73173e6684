import sys

# Stock is the reference, so it must run its torch code: flash-linear-attention rounds float32 and tunes for minutes.
sys.modules.setdefault("fla", None)
