"""Start ranks on loopback, and let accelerate shard a model on CPUs."""

import functools
import os
import socket

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed import device_mesh


def ranks(count, **variables):
    """Each one's environment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, **variables}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]


def two_cpu_ranks():
    return ranks(2, CUDA_VISIBLE_DEVICES="")


def two_checked_ranks():
    """torch checks that both make each collective call, with the same shapes. In 2.13 that crashes DDP itself."""
    return ranks(2, CUDA_VISIBLE_DEVICES="", TORCH_DISTRIBUTED_DEBUG="DETAIL")


def two_zero_ranks():
    """For DeepSpeed, which also needs `with_deepspeed()` on the path."""
    return ranks(
        2, CUDA_VISIBLE_DEVICES="", TORCH_DISTRIBUTED_DEBUG="DETAIL", DS_ACCELERATOR="cpu", RANKS_BACKEND="gloo"
    )


def two_ranks_on_one_gpu():
    """NCCL would refuse. DeepSpeed takes the local rank for the device's number."""
    return [each | {"LOCAL_RANK": 0} for each in ranks(2, RANKS_BACKEND="gloo")]


def allow_gloo():
    """With DeepSpeed, transformers names no back end. Then accelerate picks NCCL, or on CPUs counts only one rank."""
    if backend := os.environ.get("RANKS_BACKEND"):
        stock = PartialState._prepare_backend
        PartialState._prepare_backend = lambda state, cpu=False, sagemaker=False, _=None: stock(
            state, cpu, sagemaker, backend
        )
        device_mesh.get_backend = lambda *_: "shared"  # beside gloo, FSDP's mesh would start an NCCL group


def allow_fsdp_on_cpus():
    """accelerate switches FSDP on only for accelerators, though all the rest of its code runs on gloo too."""
    start = AcceleratorState.__init__

    @functools.wraps(start)
    def started(state, *args, fsdp_plugin=None, **options):
        start(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = started


def allow_ddp_on_one_gpu():
    """accelerate leaves the model of a lone rank bare."""
    stock = Accelerator.use_distributed.fget
    Accelerator.use_distributed = property(lambda a: stock(a) or a.distributed_type.startswith("MULTI_"))


def collectives_so_far():
    return torch.distributed.group.WORLD._get_sequence_number_for_group() if torch.distributed.is_initialized() else 0


def gathered(tensor):
    """A copy of the whole of it, in float32 on the CPU."""
    if hasattr(tensor, "full_tensor") and os.environ.get("RANKS_BACKEND"):  # gloo has that kind of gather only on CPUs
        torch.distributed.all_gather_object(
            shares := [None] * tensor.device_mesh.size(), tensor.detach().to_local().cpu()
        )
        tensor = torch.cat(shares)
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().float().cpu().clone()


def assign(parameter, values):
    """This rank's share of them."""
    if hasattr(parameter, "to_local"):
        mesh = parameter.device_mesh
        shares = *values.chunk(mesh.size()), values[:0]
        parameter, values = parameter.to_local(), shares[mesh.get_local_rank()]
    parameter.copy_(values)
