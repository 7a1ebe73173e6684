"""What rewritten trainers call.

`seam.score` is the one operation: score these tokens under this model. `fused_head`, `full_logits` and `chunked_loss`
each put it in the terms of one shape of TRL's source, and run that shape's stock code when it declines.
"""
