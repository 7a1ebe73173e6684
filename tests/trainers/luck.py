"""What stock's runs show of the chance in a comparison: the routers' margins, and the weight of one token."""

import functools

import torch


def watch_routers(model):
    """A list that gets each call's router, float32 logits, sorted choices, and which tokens are no padding."""
    calls, masks = [], [None]
    model.get_decoder().register_forward_pre_hook(
        lambda _decoder, _args, kwargs: masks.append(kwargs.get("attention_mask")), with_kwargs=True
    )

    def hook(name, _router, _args, outputs):
        logits = max((x for x in outputs if x.is_floating_point()), key=lambda x: x.shape[-1])
        (chosen,) = (x for x in outputs if not x.is_floating_point())
        is_whole = torch.is_tensor(masks[-1]) and masks[-1].numel() == len(chosen)
        is_real = masks[-1].flatten().cpu() != 0 if is_whole else torch.ones(len(chosen), dtype=torch.bool)
        calls.append((name, logits.detach().float().cpu(), chosen.sort().values.cpu(), is_real))

    for name, module in model.named_modules():
        if type(module).__name__.lower().endswith("topkrouter"):
            module.register_forward_hook(functools.partial(hook, name))
    return calls


def assert_no_near_ties(stock, exact):
    """Each choice is clear by many times what rounding moves a logit, so no run of about that precision flips one.

    What padding on the left attends to differs between a GPU's kernels for the two precisions, and counts for nothing.
    """
    assert stock["routing"]
    for (_, *half, is_real), (_, *whole, _) in zip(stock["routing"], exact["routing"], strict=True):
        rounded, theirs, logits, chosen = (each[is_real] for each in (*half, *whole))
        margin = logits.gather(1, chosen).amin(1) - logits.scatter(1, chosen, -torch.inf).amax(1)
        moved = (rounded - logits).abs().max()
        assert torch.equal(theirs, chosen) and margin.min() > 10 * moved, (margin.min(), moved, is_real.all())


def assert_an_expert_is_unused(stock):
    """In each layer: just one, all through the run."""
    layers = {}
    for router, _, chosen, _ in stock["routing"]:
        layers.setdefault(router, set()).update(chosen.flatten().tolist())
    experts = stock["routing"][0][1].shape[1]
    assert layers and all(len(used) == experts - 1 for used in layers.values()), layers


def watch_weights(trainer):
    """A dict that gets, by step, the factors of each token's gradient in GRPO: its advantage and its ratio."""
    steps, scores = {}, []
    score, loss = trainer._get_per_token_logps_and_entropies, trainer._compute_loss

    def scored(*args, **kwargs):
        scores[:] = result = score(*args, **kwargs)
        return result

    def watched(model, batch):
        result, logprobs = loss(model, batch), scores[0].detach()
        old = logprobs if batch.get("old_per_token_logps") is None else batch["old_per_token_logps"]
        weights = torch.stack([batch["advantages"][:, None].expand_as(old), (logprobs - old).exp()], -1)
        if model.training:
            steps.setdefault(trainer.state.global_step, []).extend(weights[batch["completion_mask"] != 0].tolist())
        return result

    trainer._get_per_token_logps_and_entropies, trainer._compute_loss = scored, watched
    return steps


def assert_many_tokens_count(exact):
    """Or the ratio of two runs' errors would be that of their roundings of a few log-probs, which can be anything."""

    def equivalent(factors):
        """So many equal ones would average as well."""
        return (factors**2).sum() ** 2 / (factors**4).sum().clamp(min=1e-30)

    for weights in exact["weights"].values():
        advantages, ratios = torch.tensor(weights).unbind(1)
        assert equivalent(advantages * ratios) >= equivalent(advantages) / 2
