"""Starting DeepSpeed, and taking its waits for the GPU out of a step."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpt.config import RunConfig
from gpt.train.optim.groups import Group
from gpt.train.ranks.world import World
from gpt.train.sizing.execution import Execution, bucket_elements, overlaps


def deepspeed_json(
    config: RunConfig, execution: Execution, groups: list[Group], world: World
) -> dict[str, Any]:
    zero, bucket, kind = config.zero, bucket_elements(groups), world.device.type
    on_host = {"device": "cpu", "pin_memory": kind == "cuda"}
    sharding: dict[str, Any] = {
        "stage": execution.stage,
        "overlap_comm": execution.stage == 3 or overlaps(config, execution, world.size, kind),
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": bucket,
        "sub_group_size": 2**62,  # the groups are small already, and must stay whole
    }
    if zero.offload_optimizer:
        sharding["offload_optimizer"] = on_host
    if zero.offload_parameters:
        sharding["offload_param"] = on_host
    settings = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed only counts samples with it
        "gradient_accumulation_steps": execution.zero_passes,
        "gradient_clipping": 0.0,  # our optimizer clips, without a wait for each group
        "bf16": {"enabled": execution.dtype == torch.bfloat16},
        "fp16": {"enabled": execution.dtype == torch.float16},
        "zero_optimization": sharding,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # which would need a C++ compiler
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every step
    }
    if execution.accumulates_in_fp32:
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return settings


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    logging.disable(logging.WARNING)  # it logs while it is being imported
    try:
        import deepspeed
    finally:
        logging.disable(logging.NOTSET)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # We use none of its C++ extensions. It would warn of each that it cannot build, and build one.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def _cuda_accelerator(is_offloaded: bool) -> Any:
    """DeepSpeed orders its streams by making the host wait, several times in each pass.

    Making every other stream wait instead gives the same order and keeps the GPU's queue full.
    Under offload the host reads the results itself, and does have to wait.
    """
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    streams = [torch.cuda.current_stream()]

    def finish(stream: torch.cuda.Stream) -> None:
        for other in streams:
            if other != stream:
                other.wait_stream(stream)

    def queueing(stream: Any) -> Any:
        stream.synchronize = partial(finish, stream)
        return stream

    def new_stream() -> Any:
        streams.append(torch.cuda.Stream())
        finish(streams[0])
        return queueing(streams[-1])

    class QueueingAccelerator(CUDA_Accelerator):  # type: ignore[misc]
        Stream = staticmethod(new_stream)

        def current_stream(self, device_index: int | None = None) -> Any:
            return queueing(super().current_stream(device_index))

        def synchronize(self, device_index: int | None = None) -> None:
            for stream in streams:
                finish(stream)

    return CUDA_Accelerator() if is_offloaded else QueueingAccelerator()


def choose_accelerator(settings: dict[str, Any], world: World) -> None:
    deepspeed = import_deepspeed(world.device)
    if world.device.type == "cuda":
        is_offloaded = "offload_optimizer" in settings["zero_optimization"]
        deepspeed.accelerator.set_accelerator(_cuda_accelerator(is_offloaded))


def parameter_sharder(settings: dict[str, Any], world: World) -> Callable[[nn.Parameter], None]:
    """The function that leaves each rank only its slice of a parameter, at stage 3."""
    deepspeed = import_deepspeed(world.device)
    deepspeed.init_distributed()
    partitioner = deepspeed.zero.Init(nn.Module(), config_dict_or_path=settings)
    return lambda parameter: partitioner._convert_to_zero_parameters([parameter])


def start_deepspeed(
    module: nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any], world: World
) -> Any:
    deepspeed = import_deepspeed(world.device)
    with redirect_stdout(None):  # it prints memory reports at any level of logging
        return deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]


def norm_of(gradients: Iterable[Tensor]) -> Tensor:
    norms = torch._foreach_norm(list(gradients), 2, torch.float32)
    return torch.stack(norms).norm()


def use_one_norm(engine: Any, world: World) -> Callable[[], Tensor]:
    """Returns the function that gives the gradient's norm while the optimizer steps.

    DeepSpeed would test each tensor for overflow, copy each to fp64 for its norm, and wait for
    the GPU after each group. One norm over all of them shows an overflow just as well.
    """
    zero = engine.optimizer

    def scaled_norm() -> Tensor:
        mine = norm_of(part for group in zero.averaged_gradients.values() for part in group)
        return world.stack(mine).norm()

    if engine.zero_offload_optimizer():
        pass  # its gradients go to the host one by one, and are measured on the way
    elif engine.zero_optimization_stage() == 3:
        zero._get_norm_groups, zero.check_overflow = lambda: [scaled_norm()], lambda: None
    else:
        zero.scaled_global_norm, zero.check_grad_overflow = scaled_norm, False
    return lambda: zero._global_grad_norm
