"""CUDA graphs, which launch all the kernels of a pass at once."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpt.device.fast_paths import matches_plain

Pass = Callable[..., Sequence[Tensor]]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class CudaGraphs:
    """One graph for each shape of a pass. They share their memory, since one runs at a time."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.dtype, self.device = name, dtype, device
        self.is_trusted, self.largest = True, 0
        self.stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        """Needed whenever a tensor that the graphs read, other than an input, has moved."""
        self.graphs: dict[Hashable, _Graph] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(
        self, run: Pass, inputs: Sequence[Tensor], key: Hashable = None
    ) -> Sequence[Tensor]:
        """`run(*inputs)` on the device, valid until the next call.

        `run` must bear being repeated, and `key` holds whatever else decides what it does.
        """
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self.graphs:
            if (size := max(tensor.numel() for tensor in inputs)) > self.largest:
                self.clear()  # the pool's blocks would be too small to reuse, and it would grow
                self.largest = size
            fixed = [tensor.to(self.device, non_blocking=True, copy=True) for tensor in inputs]
            if not (self.is_trusted and self._capture(run, fixed, key)):
                return run(*fixed)
        graph, fixed, outputs = self.graphs[key]
        for target, tensor in zip(fixed, inputs, strict=True):
            target.copy_(tensor, non_blocking=True)
        graph.replay()
        return outputs

    def _capture(self, run: Pass, inputs: list[Tensor], key: Hashable) -> bool:
        def plainly() -> list[Tensor]:
            """Also the warm-up that the capturing stream needs."""
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = run(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            expected = [output.clone() for output in outputs]
            for output in outputs:  # if it is a lasting buffer, the graph has to fill it again
                output.fill_(torch.nan)
            return expected

        def replayed() -> Sequence[Tensor]:
            graph = torch.cuda.CUDAGraph()
            # A failed capture does not leave its stream, which the outer block does for it.
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                self.graphs[key] = _Graph(graph, inputs, run(*inputs))
            graph.replay()
            return self.graphs[key].outputs

        self.is_trusted = matches_plain(self.name, replayed, plainly, self.dtype, self.device)
        if not self.is_trusted:
            self.clear()
        return self.is_trusted
