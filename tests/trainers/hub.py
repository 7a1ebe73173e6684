"""Stand-ins for the Hub kernels that transformers loads on a GPU. Its own code puts them into a model."""

import types
from collections import Counter
from unittest import mock

import torch
from transformers import integrations

CALLS = Counter()
# As the real ones, they come from no importable file, and a trace's numbers mean nothing to them.
SOURCE = """
def ran(name, x):
    assert x.dtype != torch.float64
    CALLS[name] += 1

class LigerRMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        ran("norm", hidden_states)
        return self.weight * torch.rms_norm(hidden_states, self.weight.shape, eps=self.variance_epsilon)

class Silu(torch.nn.Module):
    def forward(self, x):
        ran("activation", x)
        return x * x.sigmoid()

class GeluTanh(torch.nn.Module):
    def forward(self, x):
        ran("activation", x)
        return torch.nn.functional.gelu(x, approximate="tanh")

class apply_rotary_transformers(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        ran("rope", q)
        turned = lambda x: torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
        return tuple(x * cos.unsqueeze(unsqueeze_dim) + turned(x) * sin.unsqueeze(unsqueeze_dim) for x in (q, k))
"""


def serve(patch=lambda *arguments: mock.patch(*arguments).start(), publisher="kernels-community"):
    """From now on, on a CPU too. Returns the layers, and their mapping."""
    kernel = types.ModuleType("_kernel_0123abc")
    vars(kernel).update(torch=torch, CALLS=CALLS, layers=kernel)
    exec(SOURCE, vars(kernel))
    loaded = types.SimpleNamespace(module=kernel, repo_info=types.SimpleNamespace(repo_id=f"{publisher}/layers"))
    mapping = integrations.hub_kernels.get_kernel_mapping_transformers()
    mapping = {name: each | {"cpu": each["cuda"]} for name, each in mapping.items() if "cuda" in each}
    patch("transformers.integrations.hub_kernels._KERNEL_MAPPING_CACHE", mapping)
    patch("kernels.LayerRepository.load", lambda repository: getattr(kernel, repository.layer_name))
    patch("kernels.get_loaded_kernels", lambda: [loaded])
    patch("kernels._internals.layer.layer._CACHED_LAYER", {})
    return kernel, mapping
