"""Scenarios with users' own code in them: each kind by itself, and seeded mixtures."""

import random
from dataclasses import replace

from tests.trainers.foreign import KINDS, REGROUPING, Intrusion
from tests.trainers.scenarios import NEW, OLD, SCENARIOS

BASES = "grpo-plain-on-policy", "grpo-plain-on-policy-lora", "grpo", "rloo-plain", "dpo", "dpo-lora", "sft", "trainer"
SINGLE, VOUCHED, LATE, MIXED, OLDER, SAMPLED = [], [], [], [], [], []


def add(names, base, label, *intrusions, release=NEW):
    name = f"{base}-with-{label}"
    SCENARIOS[name] = replace(SCENARIOS[base], intrusions=intrusions, releases=(), differs_from=base)
    names.append((release, name))


for number, (kind, install) in enumerate(KINDS.items()):
    base = BASES[0] if install.cost == REGROUPING else BASES[number % 2 * 6]  # GRPO has every saving
    add(SINGLE, base, kind, Intrusion(kind, seed=number))
    if base != BASES[0]:
        add(SAMPLED, BASES[0], kind, Intrusion(kind, seed=number))
    if install.vouchable:
        add(VOUCHED, BASES[number % 2], f"vouched-{kind}", Intrusion(kind, seed=number, vouched=True))
for base, kind in ("grpo-plain", "patched_reduction"), ("dpo", "patched_reduction"), ("sft", "mask_hook"):
    add(OLDER, base, f"older-{kind}", Intrusion(kind), release=OLD)
add(SINGLE, BASES[0], "patched_reduction-regrouped", Intrusion("patched_reduction"))
for base, kind in ("grpo-plain", "gradient_hook"), ("grpo-plain-long-generation-batch", "forward_hook"):
    add(LATE, base, f"late-{kind}", Intrusion(kind, step=1))

for seed in range(96):
    rng, intrusions = random.Random(seed), []
    for kind in rng.sample(sorted(KINDS), rng.choice([1, 1, 2])):
        step = rng.randrange(3)
        until = rng.choice([None, step + 1]) if not intrusions else None
        vouched = KINDS[kind].vouchable and rng.random() < 0.4
        intrusions.append(Intrusion(kind, step, until, rng.randrange(1000), vouched))
    if len(intrusions) > 1:  # one that is taken out must not be wrapped by the other
        intrusions[0] = replace(intrusions[0], until=None)
    add(MIXED, rng.choice(BASES), f"seed-{seed}", *intrusions)
