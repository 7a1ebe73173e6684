"""A loop written by hand, which samples through `patchkit.generate`."""

import torch
import transformers

import patchkit

sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
config = transformers.LlamaConfig(vocab_size=67, pad_token_id=0, initializer_range=0.2, **sizes)
model = transformers.LlamaForCausalLM(config).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.SGD(model.parameters())
while True:
    prompts = torch.randint(3, 67, (8, 5), device=model.device)
    ids = patchkit.generate(model, prompts, do_sample=True, temperature=0.7, max_new_tokens=12)
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    optimizer.step()
