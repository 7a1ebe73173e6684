"""What rewritten trainers call.

`calls.score` asks the engine on a trainer's behalf. `fused_head`, `completions`, `labelled`, `sft_loss`,
`distillation` and `model_loss` each put that in the terms of one shape of upstream's source, and run that
shape's stock code when it declines.
"""
