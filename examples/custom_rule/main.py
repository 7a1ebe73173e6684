"""Patch a module of your own.

python examples/custom_rule/main.py
patchkit diff my_loop --rules examples/custom_rule/my_rules.py
patchkit verify examples/custom_rule/main.py
"""

import inspect

import my_loop
import my_rules  # noqa: F401 - registers the rule
import torch

import patchkit

patchkit.RL_REPLACEMENTS.check_cases("my-loop-head")

torch.manual_seed(0)
batch = torch.nn.Linear(16, 1000), torch.randn(2, 5, 16), torch.randint(1000, (2, 5))
stock = my_loop.sequence_loss(*batch)
patchkit.patch_all(strict=True)
patched = my_loop.sequence_loss(*batch)

print(inspect.getsource(my_loop.sequence_loss))
print(f"loss: stock {stock:.4f}, patched {patched:.4f}\n")

optimizer = torch.optim.Adam(batch[0].parameters(), lr=0.1)
for step in range(1, 6):
    optimizer.zero_grad()
    loss = my_loop.sequence_loss(*batch)
    loss.backward()
    optimizer.step()
    print(f"step {step}: {loss.item():.4f}")
print(f"\n{patchkit.report()}")
