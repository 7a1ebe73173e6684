"""Norms, RoPE and gated MLPs, in any of transformers' modeling files. They are known by what they compute."""

from dataclasses import replace

from patchkit.patcher.registry import Sweep
from patchkit.replacements.rules import EXPERTS, MODELING

# Each entry that these reach returns None when the stock code should run. Under torch.compile none is even looked up.
# TorchScript leaves out the code behind `patchkit_scripting()`, which it could not compile.
CALLS = """
    from torch.compiler import is_compiling as patchkit_compiling
    from torch.jit import is_scripting as patchkit_scripting

    from patchkit import RL_REPLACEMENTS


    def patchkit_fused(name, *args, **options):
        return None if patchkit_compiling() else RL_REPLACEMENTS[name](*args, **options)


    def patchkit_gated(act, gate, up):
        fused = patchkit_fused("fused_glu", act, gate, up)
        return act(gate) * up if fused is None else fused


    def patchkit_normed(norm, x):
        fused = patchkit_fused("fused_layer_norm_module", norm, x)
        return norm(x) if fused is None else fused
"""


def _sweep(name: str, forms: dict[str, str], matches: tuple[str, ...], near_misses: tuple[str, ...]) -> Sweep:
    """`forms` maps the lines that match to the one that is new, in which STOCK stands for the old expression."""

    def scriptable(old: str, new: str) -> str:
        stock = old.rpartition("- ")[2]
        return new if "- return" in old else f"({stock} if patchkit_scripting() else {new.replace('STOCK', stock)})"

    patch = "\n\n".join(f"{old}\n+ {scriptable(old, new)}" for old, new in forms.items())
    return Sweep(
        name=name,
        feature="layers",
        module=MODELING,
        uses=("layer_calls",),
        patch=patch,
        guard="not patchkit_scripting()",
        matches=matches,
        near_misses=near_misses,
    )


def _unit(x: str) -> str:
    return f"({x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + $eps))"


def _turned(x: str) -> str:
    return f"torch.cat((-{x}[..., {x}.shape[-1] // 2 :], {x}[..., : {x}.shape[-1] // 2]), dim=-1)"


def _rotated(x: str, cos: str = "$cos.unsqueeze($dim)", sin: str = "$sin.unsqueeze($dim)") -> str:
    return f"({x} * {cos} + {_turned(x)} * {sin})"


def _partly_rotated(x: str) -> str:
    size = "$cos.unsqueeze($dim).shape[-1]"
    return f"torch.cat([{_rotated(f'{x}[..., :{size}]')}, {x}[..., {size} :]], dim=-1)"


def _if_fusable(act: str) -> str:
    return f'if patchkit_fused("fusable_activation", self.{act}) else STOCK'


def _both(form: str) -> str:
    return f"- return ({form.replace('$x', '$q')}, {form.replace('$x', '$k')})"


_WIDE = "$x.to(torch.float32)"
_CENTRED = f"({_WIDE} - {_WIDE}.mean(-1, keepdim=True))"
_RMS = 'patchkit_fused("fused_rms_norm", $x, $weight, $eps'
_ROPE = 'patchkit_fused("fused_rope", $q, $k, $cos, $sin'

_NORM_CASE = """
class Norm:
    def forward(self, h):
        kind = h.dtype
        h = h.to(torch.float32)
        square = h.pow(2).mean(-1, keepdim=True)
        return self.weight * (h * torch.rsqrt(square + self.tiny)).to(kind)
"""
_HELPED_NORM_CASE = """
class Norm:
    def unit(self, y):
        return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + self.tiny)

    def forward(self, h):
        return (self.unit(h.float()) * (1.0 + self.weight.float())).type_as(h)
"""
_BARE_NORM_CASE = """
def unit(self, y):
    square = y.pow(2).mean(-1, keepdim=True) + self.tiny
    return y * torch.pow(square, -0.5)
"""
_CENTRED_CASE = """
def forward(self, h):
    wide = h.to(torch.float32)
    centred = wide - wide.mean(-1, keepdim=True)
    unit = centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + self.tiny)
    return (self.weight.to(torch.float32) * unit).to(h.dtype)
"""
_MODULE_CASE = """
class Block:
    def __init__(self):
        self.first = nn.LayerNorm(8, eps=0.1)

    def forward(self, h):
        return h + self.first(h)
"""
_ROPE_CASE = """
def turn(x):
    low, high = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-high, low), dim=-1)

def embed(a, b, c, s, axis=1):
    c, s = c.unsqueeze(axis), s.unsqueeze(axis)
    return a * c + turn(a) * s, b * c + turn(b) * s
"""
_SINGLE_ROPE_CASE = _ROPE_CASE.replace("a, b, c", "a, c").replace(", b * c + turn(b) * s", "")
_GATED_CASE = """
def forward(self, h):
    return self.down(self.act_fn(self.gate(h)) * self.up(h))
"""

_GATED = _sweep(
    "gated-mlp",
    {
        f"- self.{act}($gate) * $up": f"patchkit_gated(self.{act}, $gate, $up) {_if_fusable(act)}"
        for act in ("act_fn", "activation_fn", "act", "activation")
    }
    | {
        f"- $up * self.{act}($gate)": f"patchkit_gated(up=$up, act=self.{act}, gate=$gate) {_if_fusable(act)}"
        for act in ("act_fn", "activation_fn")
    },
    (_GATED_CASE, _GATED_CASE.replace("self.act_fn(self.gate(h)) * self.up(h)", "up * self.activation_fn(gate)")),
    (_GATED_CASE.replace("*", "+"), _GATED_CASE.replace("gate(h)", "gate(h), limit")),
)

RULES = (
    _sweep(
        "rms-norm",
        {
            f"- return $weight * {_unit(_WIDE)}.to($x.dtype)": f"{_RMS}, promoted=True)",  # Llama
            f"- return ($weight * {_unit(_WIDE)}).to($x.dtype)": f"{_RMS})",  # OLMo
            f"- return ($weight.to(torch.float32) * {_unit(_WIDE)}).to($x.dtype)": f"{_RMS})",
            f"- return ({_unit('$x.float()')} * $weight.float()).type_as($x)": f"{_RMS})",
            f"- return ({_unit('$x.float()')} * (1.0 + $weight.float())).type_as($x)": f"{_RMS}, offset=1.0)",  # Gemma
            # The helper of a norm whose weight is optional.
            "- return $x * torch.pow($x.pow(2).mean(-1, keepdim=True) + $eps, -0.5)": (
                'patchkit_fused("fused_rms_norm", $x, None, $eps)'
            ),
        },
        (_NORM_CASE, _HELPED_NORM_CASE, _BARE_NORM_CASE),
        (
            _NORM_CASE.replace("mean(-1", "mean(-2"),
            _NORM_CASE.replace("self.weight", "self.weight.exp()"),
            _NORM_CASE.replace("        square =", "        unused = h.mul_(2)\n        square ="),
            _NORM_CASE.replace("        square =", "        if self.gated: h = h * 2\n        square ="),
            _HELPED_NORM_CASE.replace("pow(2)", "abs()"),
            _HELPED_NORM_CASE.replace("1.0 +", "2.0 +"),
            _BARE_NORM_CASE.replace("-0.5", "0.5"),
        ),
    ),
    _sweep(
        "layer-norm",
        {
            f"- return ($weight.to(torch.float32) * {_unit(_CENTRED)}).to($x.dtype)": (
                'patchkit_fused("fused_layer_norm", $x, $weight, None, $eps)'  # Cohere
            ),
            "= $norm = nn.LayerNorm($$_)\n- $norm($x)": "patchkit_normed($norm, $x)",
            "= $norm = LayerNorm($$_)\n- $norm($x)": "patchkit_normed($norm, $x)",
        },
        (_CENTRED_CASE, _MODULE_CASE, _MODULE_CASE.replace("nn.", "")),
        (_CENTRED_CASE.replace("wide - wide", "wide + wide"), _MODULE_CASE.replace("LayerNorm", "GroupNorm")),
    ),
    _sweep(
        "rope",
        {
            _both(_rotated("$x")): f"{_ROPE}, $dim, promoted=True)",
            _both(f"{_rotated('$x')}.to($x.dtype)"): f"{_ROPE}, $dim)",  # OLMo
            _both(_partly_rotated("$x")): f"{_ROPE}, $dim, promoted=True, partial=True)",
            f"- return {_rotated('$q')}": 'patchkit_fused("fused_rope", $q, None, $cos, $sin, $dim, promoted=True)',
            # Vision towers: no batch, and in float32.
            _both(
                f"{_rotated('$x.float()', '$cos.unsqueeze(-2).float()', '$sin.unsqueeze(-2).float()')}.to($x.dtype)"
            ): (f"{_ROPE}, -2)"),
        },
        (_ROPE_CASE, _SINGLE_ROPE_CASE),
        (
            _ROPE_CASE.replace("(-high, low)", "(high, -low)"),
            _ROPE_CASE.replace(": x.shape[-1] // 2]", "::2]"),
            _ROPE_CASE.replace("turn(b)", "turn(a)"),
            _ROPE_CASE.replace("def turn", "@cached\ndef turn"),
            _ROPE_CASE + "turn = other",
            _SINGLE_ROPE_CASE.replace("turn(a) * s", "turn(a) * c"),
        ),
    ),
    _GATED,
    replace(_GATED, name="gated-experts", module=EXPERTS),
)
