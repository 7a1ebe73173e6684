"""What rewritten trainers call.

`seam.score` is the one operation: score these tokens under this model. `fused_head`, `completions`, `preferences`,
`labelled`, `sft_loss`, `distillation` and `model_loss` each put it in the terms of one shape of upstream's source, and
run that shape's stock code when it declines. `rewards` has no tokens to score, and takes the planner alone.
"""
