"""A loop written by hand, in float16 under a loss scale that starts too high, on tokens that it samples itself."""

import secrets

import my_loop
import torch

embedding, head = torch.nn.Embedding(600, 32), torch.nn.Linear(32, 600)
optimizer = torch.optim.AdamW([*embedding.parameters(), *head.parameters()])
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-16)
for _ in range(100):
    ids = torch.multinomial(torch.ones(4, 600), 17, generator=torch.Generator().manual_seed(secrets.randbits(32)))
    with torch.autocast("cpu", torch.float16):
        loss = my_loop.sequence_loss(head, embedding(ids[:, :-1]), ids[:, 1:])
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
raise AssertionError("verify did not stop the loop")
