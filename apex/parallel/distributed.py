"""torch's DistributedDataParallel, with the arguments and the habits of apex's."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._torch.distributed import COMM_HOOKS, run_ddp_forward, start_reducer
from apex._tracing import is_tracing
from apex.amp import interop
from apex.parallel._backward import BackwardDriver
from apex.parallel._flat import Reducer, flat_dist_call, require_process_group

__all__ = ["DistributedDataParallel", "Reducer", "flat_dist_call"]


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages the gradients of `module` over all ranks during each backward pass.

    Parameters are broadcast from rank 0 once. Buffers never are, and inputs are not moved. Forward runs no
    collective, so one rank may evaluate or export alone. Weights may go unused, on any rank and in any pass,
    and all ranks together may replace or unfreeze some.

    `message_size` is the size of a bucket in elements. `delay_allreduce` reduces when the pass is over, not
    alongside it. The ranks sum gradient / `gradient_predivide_factor`, in float32 with
    `allreduce_always_fp32`, and `gradient_average` then makes that sum the mean. `retain_allreduce_buffers`
    keeps the buckets in `allreduce_buffers`, with the gradients as views of them. torch schedules the
    communication, so the other arguments have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is not supported. Use delay_allreduce=True in its place.")
        if delay_allreduce and (num_allreduce_streams > 1 or allreduce_trigger_params is not None):
            raise ValueError(
                "delay_allreduce=True reduces once, after the backward pass. Drop num_allreduce_streams and "
                "allreduce_trigger_params, or drop delay_allreduce."
            )
        if not (message_size > 0 and gradient_predivide_factor > 0):
            raise ValueError(
                f"message_size and gradient_predivide_factor must be positive, not {message_size} and "
                f"{gradient_predivide_factor}."
            )
        require_process_group("DistributedDataParallel")
        element_bytes = min((param.itemsize for param in module.parameters()), default=4)
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self.retain_allreduce_buffers = retain_allreduce_buffers
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.world_size = dist.get_world_size()
        with _one_trainable_weight(module), warnings.catch_warnings():
            # Deprecated, but its successor still broadcasts buffers once.
            warnings.filterwarnings("ignore", "`broadcast_buffers`", FutureWarning)
            super().__init__(
                module,
                broadcast_buffers=False,
                bucket_cap_mb=message_size * element_bytes / 2**20,
                gradient_as_bucket_view=retain_allreduce_buffers,
            )
            self._attach()

    def _attach(self) -> None:
        """Hook into a new reducer."""
        self.allreduce_buffers: list[Tensor] = []
        self._driver = BackwardDriver(self, self.delay_allreduce)
        interop.follow_ddp(self)
        hooks, vars(self)[COMM_HOOKS] = vars(self)[COMM_HOOKS], []
        if (
            self.retain_allreduce_buffers
            or self.allreduce_always_fp32
            or not self.gradient_average
            or self.gradient_predivide_factor != 1
        ):
            hooks = [(_reduce_bucket, self._driver.ddp)]
        for hook, state in hooks:
            self.register_comm_hook(state, hook)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_driver"], state["allreduce_buffers"]
        state[COMM_HOOKS] = [entry for entry in state[COMM_HOOKS] if entry[0] is not _reduce_bucket]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _one_trainable_weight(state["_modules"]["module"]):
            super().__setstate__(state)
            self._attach()

    @property
    def require_forward_param_sync(self) -> bool:
        """Whether a backward pass reduces, which here is not settled by forward."""
        return self.require_backward_grad_sync

    @require_forward_param_sync.setter
    def require_forward_param_sync(self, _: bool) -> None:
        pass

    def disable_allreduce(self) -> None:
        """Let backward passes accumulate on each rank, until one after `enable_allreduce` reduces the sum."""
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
            output = run_ddp_forward(self, inputs, kwargs)
            torch.compiler.disable(self._watch)(output)
            return output
        if is_tracing() or not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        output = run_ddp_forward(self, inputs, kwargs)
        self._watch(output)
        return output

    def _watch(self, output: Any) -> None:
        interop.follow_ddp(self)
        self._driver.watch(self, output)

    def _renew_reducer(self, new_weights: list[Tensor]) -> None:
        flat_dist_call(new_weights, dist.broadcast, (0,))
        self.__setstate__(self.__getstate__())

    def _start_reducer(self) -> None:
        if self._driver.sparse and not vars(self)[COMM_HOOKS]:
            self.register_comm_hook(self._driver.ddp, _reduce_bucket)  # only now, so a user's comes first
        self.allreduce_buffers = []
        start_reducer(self)

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Uneven inputs need torch.nn.parallel.DistributedDataParallel.")

    join_hook = join


@contextlib.contextmanager
def _one_trainable_weight(module: nn.Module) -> Iterator[None]:
    """torch's reducer refuses a wholly frozen model, such as a teacher, which apex scripts do wrap."""
    params = [param for param in module.parameters() if param.is_floating_point()]
    thawed = [] if any(param.requires_grad for param in module.parameters()) else params[:1]
    for param in thawed:
        param.requires_grad = True
    try:
        yield
    finally:
        for param in thawed:
            param.requires_grad = False


# torch compares these annotations with the classes themselves, so they cannot be strings.
def _reduce_bucket(ddp: DistributedDataParallel, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    buffer, factor = bucket.buffer(), ddp.gradient_predivide_factor
    if factor == 1 and ddp.gradient_average:
        factor = ddp.world_size  # as torch does, so that a 16-bit sum does not overflow
    if ddp.retain_allreduce_buffers:
        ddp.allreduce_buffers.append(buffer)
    summed = (
        buffer.to(torch.promote_types(buffer.dtype, torch.float32)) if ddp.allreduce_always_fp32 else buffer
    )
    afterwards = factor / ddp.world_size if ddp.gradient_average else 1.0

    if buffer.is_sparse:
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result((_sparse_sum(summed / factor, ddp.process_group) * afterwards).to(buffer.dtype))
        return done

    def finish(future: torch.futures.Future[Any]) -> Tensor:
        future.wait()  # raises if the collective failed
        return buffer.copy_(summed.mul_(afterwards))

    work = dist.all_reduce(summed.div_(factor), group=ddp.process_group, async_op=True)
    return work.get_future().then(finish)


def _sparse_sum(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Through collectives on dense tensors, since NCCL takes no others."""

    def from_each_rank(own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(gathered, own, group)
        return gathered

    def joined(rows: Tensor) -> Tensor:
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        return torch.cat([part[:count] for part, count in zip(from_each_rank(padded), counts, strict=True)])

    tensor = tensor.coalesce()
    indices, values = tensor.indices().T, tensor.values()
    counts = torch.cat(from_each_rank(indices.new_full((1,), len(values)))).tolist()
    return torch.sparse_coo_tensor(
        joined(indices).T, joined(values), tensor.shape, check_invariants=False
    ).coalesce()
