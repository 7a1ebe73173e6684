"""Users' own code, of every kind, for a worker to put into a model in mid-run. Each piece notes what it is shown."""

import contextlib
import copy
import functools
import random
import sys
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# What each kind costs: the plan (packing, sharing, skipping), everything, or the regrouping alone.
PLAN, ALL, REGROUPING = "plan", "all", "regrouping"
KINDS = {}


@dataclass(frozen=True)
class Intrusion:
    kind: str
    step: int = 0  # it comes before this optimizer step
    until: int | None = None
    seed: int = 0  # picks the place
    vouched: bool = False


def kind(cost, vouchable=False):
    def register(install):
        KINDS[install.__name__] = install
        install.cost, install.vouchable = cost, vouchable
        return install

    return register


def _remove(holder, name):
    with contextlib.suppress(AttributeError):  # `eval()` drops the `forward` of a layer that could have a Hub kernel
        delattr(holder, name)


class Site:
    """One intrusion's view of a trainer."""

    def __init__(self, trainer, intrusion, seen):
        self.trainer, self.intrusion, self.seen = trainer, intrusion, seen
        self.undo, self.rng = contextlib.ExitStack(), random.Random(intrusion.seed)
        self.model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
        self.layer = self.rng.choice(self.model.model.layers)
        self.source = sys.modules[type(self.model).__module__]

    def place(self):
        layer, body = self.layer, self.model.model
        inside = layer.mlp, layer.mlp.act_fn, layer.mlp.up_proj, layer.input_layernorm, layer.self_attn.o_proj
        return self.rng.choice([layer, body.norm, *inside])

    def note(self, x):
        self.seen.append((tuple(x.shape), torch.is_grad_enabled(), float(x.detach().float().abs().sum())))

    def bend(self, x):
        """Unless it is vouched for, it depends on the padded layout, where no short probe would see that."""
        self.note(x)
        if self.intrusion.vouched:
            return 1.2 * x + 0.1 * x.tanh()
        rows, columns = (torch.arange(size, device=x.device) for size in (x.shape[0], x.shape[-2]))
        late = (columns >= 9)[:, None] * (1 + rows % 3).view(-1, *[1] * (x.ndim - 1))
        return x * (1 + 0.2 * late).to(x.dtype)

    def own(self, code):
        if self.intrusion.vouched and "patchkit" in sys.modules:
            return sys.modules["patchkit"].tokenwise(code)
        return code

    def hook(self, register, hook, **options):
        self.undo.enter_context(register(self.own(hook), **options))

    def set(self, holder, name, value):
        if name in vars(holder) or name in getattr(holder, "_modules", ()) or name == "__class__":
            self.undo.callback(setattr, holder, name, getattr(holder, name))
        else:
            self.undo.callback(_remove, holder, name)
        setattr(holder, name, value)

    def wrap(self, holder, name, change=None):
        """With `functools.wraps`, so that no name gives it away."""
        old = getattr(holder, name)

        @functools.wraps(old)
        def new(*args, **kwargs):
            return (change or self.bend)(old(*args, **kwargs))

        self.set(holder, name, self.own(new))


class Intruder(transformers.TrainerCallback):
    def __init__(self, trainer, intrusions):
        self.seen = []
        self.sites = [Site(trainer, intrusion, self.seen) for intrusion in intrusions]

    def on_step_begin(self, args, state, control, **_):
        for site in self.sites:
            if state.global_step == site.intrusion.until:
                site.undo.close()
            if state.global_step == site.intrusion.step:
                KINDS[site.intrusion.kind](site)

    def close(self):
        for site in reversed(self.sites):
            site.undo.close()


@kind(PLAN, vouchable=True)
def forward_hook(site):
    site.hook(site.place().register_forward_hook, lambda _module, _args, out: site.bend(out))


@kind(PLAN, vouchable=True)
def pre_hook(site):
    site.hook(site.place().register_forward_pre_hook, lambda _module, args: (site.bend(args[0]), *args[1:]))


@kind(PLAN)
def reading_hook(site):
    site.hook(site.model.model.embed_tokens.register_forward_hook, lambda _module, _args, out: site.note(out))


@kind(PLAN)
def backward_hook(site):
    site.hook(site.model.model.norm.register_full_backward_hook, lambda _module, grads, _: (site.bend(grads[0]),))


@kind(PLAN)
def backward_pre_hook(site):
    site.hook(site.model.model.norm.register_full_backward_pre_hook, lambda _module, grads: (site.bend(grads[0]),))


@kind(PLAN)
def activation_hook(site):
    def hook(_module, _args, out):
        if out.requires_grad:
            out.register_hook(site.bend)

    site.hook(site.model.model.norm.register_forward_hook, hook)


@kind(PLAN)
def mask_hook(site):
    def hook(_module, args, kwargs):
        if kwargs.get("attention_mask") is None:  # as in sampling
            return None
        site.note(mask := kwargs["attention_mask"].clone())
        mask[:, -3:-2] = 0
        return args, kwargs | {"attention_mask": mask}

    site.hook(site.model.model.register_forward_pre_hook, hook, with_kwargs=True)


@kind(PLAN)
def logit_lens(site):
    """It calls the head, which patchkit has taken over."""
    head = site.model.lm_head
    site.hook(site.layer.register_forward_hook, lambda _m, _args, out: out + 0.1 * site.bend(head(out))[..., :32])


@kind(PLAN, vouchable=True)
def instance_forward(site):
    site.wrap(site.place(), "forward")


@kind(PLAN, vouchable=True)
def patched_class(site):
    site.wrap(site.rng.choice([type(site.layer.mlp), type(site.layer.mlp.act_fn)]), "forward")


@kind(PLAN)
def patched_call(site):
    site.wrap(type(site.layer.mlp), "__call__")


@kind(PLAN, vouchable=True)
def patched_helper(site):
    site.wrap(site.source, "rotate_half")


@kind(PLAN)
def patched_torch(site):
    site.wrap(nn.functional, site.rng.choice(["silu", "scaled_dot_product_attention"]))


@kind(ALL)
def patched_operator(site):
    site.wrap(torch.Tensor, "__neg__", lambda x: site.bend(x) if x.ndim == 4 else x)


@kind(PLAN)
def autograd_function(site):
    class Bent(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: x.clone())
        backward = staticmethod(lambda _context, gradient: site.bend(gradient))

    site.set(site.source, "rotate_half", Bent.apply)


@kind(PLAN)
def hooks_in_order(site):
    """One keeps a mask that the next uses."""
    mlp, masks = site.layer.mlp, []
    site.hook(mlp.act_fn.register_forward_hook, lambda _module, _args, out: masks.append(out > 0))
    site.hook(mlp.up_proj.register_forward_hook, lambda _module, _args, out: site.bend(out) * masks.pop())


@kind(PLAN)
def computed_weight(site):
    norm = site.model.model.norm

    class Computed(type(norm)):
        @property
        def weight(self):
            site.note(weight := self._parameters["weight"])
            return 1.2 * weight

    site.set(norm, "__class__", Computed)


@kind(PLAN)
def own_layer_list(site):
    class Reversed(nn.ModuleList):
        def __iter__(self):
            site.note(torch.ones(len(self)))
            return reversed(list(super().__iter__()))

    site.set(site.model.model.layers, "__class__", Reversed)


@kind(PLAN)
def another_models_helper(site):
    """Known code, but not where its library bound it."""
    from transformers.models.glm.modeling_glm import rotate_half

    site.set(site.source, "rotate_half", rotate_half)


@kind(PLAN)
def attention_function(site):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    ALL_ATTENTION_FUNCTIONS["sdpa"] = functools.wraps(sdpa)(lambda m, q, *a, **k: sdpa(m, site.bend(q), *a, **k))
    site.undo.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, "sdpa")


@kind(PLAN)
def attention_helper(site):
    old = transformers.masking_utils.causal_mask_function

    def windowed(batch, head, query, key):
        return old(batch, head, query, key) & (query - key < 9)

    site.set(transformers.masking_utils, "causal_mask_function", functools.wraps(old)(windowed))


@kind(PLAN, vouchable=True)
def subclass(site):
    module = site.rng.choice([site.layer.mlp, site.layer.input_layernorm])

    class Bent(type(module)):
        def forward(self, x):
            return site.bend(super().forward(x))

    site.set(module, "__class__", site.own(Bent))


@kind(PLAN, vouchable=True)
def own_attention(site):
    class Bent(type(site.layer.self_attn)):
        def forward(self, hidden_states, **rest):
            return super().forward(site.bend(hidden_states), **rest)

    site.set(site.layer.self_attn, "__class__", site.own(Bent))


@kind(PLAN, vouchable=True)
def own_adapter(site):
    class Gate(nn.Module):
        def forward(self, x):
            return site.bend(x)

    class Adapter(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.gate = inner, Gate()

        def forward(self, x):
            return self.gate(self.inner(x))

    site.set(site.layer, "mlp", site.own(Adapter)(site.layer.mlp))


@kind(PLAN)
def own_checkpointing(site):
    def checkpoint(layer, x, *rest):
        return torch.utils.checkpoint.checkpoint(layer, site.bend(x), *rest, use_reentrant=False)

    old = site.model._set_gradient_checkpointing
    site.set(site.model, "_set_gradient_checkpointing", lambda enable, **_: old(enable, checkpoint))
    site.undo.callback(old, True, site.layer._gradient_checkpointing_func)
    old(True, checkpoint)


@kind(PLAN, vouchable=False)
def captured_for_the_loss(site):
    """The hook itself is harmless, and is vouched for. The override that reads what it kept is not."""
    kept, old = {}, site.trainer.compute_loss

    def hook(_module, _args, out):
        kept["states"] = out

    def compute_loss(*args, **kwargs):
        loss = old(*args, **kwargs)
        return loss if isinstance(loss, tuple) else loss + 0.1 * site.bend(kept["states"])[:, -1].square().mean()

    vouch = getattr(sys.modules.get("patchkit"), "tokenwise", lambda code: code)
    site.hook(site.model.model.norm.register_forward_hook, vouch(hook))
    site.set(site.trainer, "compute_loss", compute_loss)


@kind(ALL)
def global_hook(site):
    def hook(module, _args, out):
        return site.bend(out) if module is site.layer.mlp else None

    site.hook(nn.modules.module.register_module_forward_hook, hook)


@kind(ALL)
def function_mode(site):
    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            return site.bend(out) if function is nn.functional.embedding else out

    site.undo.enter_context(Mode())


@kind(ALL)
def model_pre_hook(site):
    def hook(_module, args, kwargs):
        site.note(ids := kwargs["input_ids"].clone())
        ids[:, -3:-2] = 5
        return args, kwargs | {"input_ids": ids}

    site.hook(site.trainer.model.register_forward_pre_hook, hook, with_kwargs=True)


@kind(ALL)
def patched_linear(site):
    site.wrap(nn.Linear, "forward", lambda x: site.bend(x) if x.shape[-1] == 48 else x)


@kind(ALL)
def patched_reduction(site):
    """What TRL's own head, or its trainer, gives the logits to."""
    utils, home = sys.modules["trl.trainer.utils"], sys.modules[type(site.trainer).__module__]
    if hasattr(utils, "add_fused_lm_head"):
        old = utils._ChunkedLogProbFunction.forward
        new = staticmethod(lambda *args: old(args[0], site.bend(args[1][None])[0], *args[2:]))
        site.undo.callback(setattr, utils._ChunkedLogProbFunction, "forward", staticmethod(old))
        utils._ChunkedLogProbFunction.forward = new
    else:
        site.wrap(home, "selective_log_softmax", lambda x: 1.1 * site.bend(x[..., None])[..., 0])


def _trained(site):
    return site.rng.choice([parameter for parameter in site.layer.parameters() if parameter.requires_grad])


def _clipped(site, gradient):
    site.note(gradient)
    return gradient.clamp_(-1e-3, 1e-3)


@kind(REGROUPING)
def gradient_hook(site):
    site.hook(_trained(site).register_hook, functools.partial(_clipped, site))


@kind(REGROUPING)
def accumulated_gradient_hook(site):
    site.hook(_trained(site).register_post_accumulate_grad_hook, lambda p: (_clipped(site, p.grad), None)[1])


@kind(REGROUPING)
def accumulator_hook(site):
    site.node = torch.autograd.graph.get_gradient_edge(_trained(site)).node
    site.hook(site.node.register_prehook, lambda grads: (_clipped(site, grads[0].clone()),))


@kind(REGROUPING)
def micro_batch_callback(site):
    parameter = _trained(site)

    class Clipping(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            _clipped(site, parameter.grad)

    site.trainer.callback_handler.callbacks = [*site.trainer.callback_handler.callbacks, Clipping()]
    site.undo.callback(site.trainer.remove_callback, Clipping)


@kind(REGROUPING)
def patched_backward(site):
    parameter = _trained(site)
    site.wrap(site.trainer.accelerator, "backward", lambda _: _clipped(site, parameter.grad))


# Changes with no foreign code in them, and the usual scripts. These cost nothing.


@kind(None)
def swapped_layer(site):
    layers = site.model.model.layers
    site.set(layers, "1", copy.deepcopy(layers[0]))
    layers[1].self_attn.layer_idx = 1


@kind(None)
def changed_settings(site):
    site.set(site.layer.self_attn, "scaling", 0.9)
    site.set(site.layer.input_layernorm, "variance_epsilon", 0.3)


@kind(None)
def frozen_layer(site):
    """Not its adapters, which PEFT thaws again between a forward pass and its recomputation."""
    for parameter in (each for name, each in site.layer.mlp.named_parameters() if "lora_" not in name):
        site.undo.callback(parameter.requires_grad_, parameter.requires_grad)
        parameter.requires_grad_(False)


@kind(None)
def inputs_require_grad(site):
    def make_inputs_require_grad(module, inputs, output):
        """As many scripts have it."""
        output.requires_grad_(True)

    site.model.enable_input_require_grads()
    for hook in make_inputs_require_grad, lambda m, i, o: o.requires_grad_():
        site.undo.enter_context(site.model.get_input_embeddings().register_forward_hook(hook))


@kind(None)
def unused_module(site):
    class ValueHead(nn.Module):
        def forward(self, x):
            return site.bend(x)

    site.set(site.model, "value_head", ValueHead())


@kind(None)
def unused_back_end(site):
    site.wrap(site.source, "eager_attention_forward")
