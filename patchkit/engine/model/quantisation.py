"""The quantised layers of known libraries that do not treat each token alone.

The others round only their weights, or scale each token by itself or by a constant, as transformers' FP8 layers do.
"""

from torch import nn

from patchkit.engine.model.describe import Model
from patchkit.engine.model.probe import once_per_model
from patchkit.engine.reasons import Reason, Why


@once_per_model
def quantises_by_batch(model: Model) -> Reason | None:
    return next(filter(None, map(_by_batch, model.description.modules)), None)


def _by_batch(module: nn.Module) -> Reason | None:
    state = vars(module).get("state") if isinstance(module, nn.Linear) else None  # of bitsandbytes' 8-bit layer
    if getattr(state, "threshold", 0):
        return Why.OUTLIERS()
    # A trained 8-bit weight's gradient has a scale for each column. NVFP4 has another kernel for a few tokens.
    if getattr(state, "has_fp16_weights", False) or type(module).__module__ == "transformers.integrations.nvfp4":
        return Why.BATCH_ROUNDING(module=type(module).__name__)
    return None
