"""SFT with the kinds of dropout and noise that the arguments name."""

import sys

import peft
import torch
import trl

from tests.trainers import tiny

kinds = sys.argv[1:]
config = trl.SFTConfig(
    "out",
    max_steps=2,
    neftune_noise_alpha=5 if "neftune" in kinds else None,
    bf16=False,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
if "jitter" in kinds:
    model = tiny.model("moe-mixtral-decisive", router_jitter_noise=0.05)
else:
    model = (
        tiny.model("dropout")
        if "residual" in kinds
        else tiny.model("llama", attention_dropout=0.1 * ("attention" in kinds))
    )
lora = peft.LoraConfig(r=4, lora_dropout=0.05, target_modules="all-linear") if "lora" in kinds else None
data, tokenizer = tiny.dataset("SFT", 32), tiny.tokenizer()
trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, peft_config=lora).train()
