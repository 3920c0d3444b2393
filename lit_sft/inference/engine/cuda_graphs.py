"""CUDA graphs, which launch all the kernels of a function with one call from Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class CudaGraphs:
    """The graphs of one function: one for each set of shapes, captured when it is first needed.

    A graph holds the address of every other tensor that the function uses, so those may change only
    in place. Calling the function twice with the same inputs must be harmless.
    """

    def __init__(self) -> None:
        self._graphs: dict[tuple[torch.Size, ...], tuple[Any, Any, Tensor]] = {}
        self._pool: Any = None  # the graphs never run at the same time, so they share their memory

    def run(self, function: Callable[[Any], Tensor], inputs: Any) -> Tensor:
        """`inputs` holds tensors, in any nesting of tuples and dictionaries."""
        tensors = tree_leaves(inputs)
        shapes = tuple(tensor.shape for tensor in tensors)
        with torch.cuda.device(tensors[0].device):
            if shapes not in self._graphs:
                self._graphs[shapes] = self._capture(function, tree_map(torch.clone, inputs))
            graph, captured_inputs, output = self._graphs[shapes]
            for target, tensor in zip(tree_leaves(captured_inputs), tensors, strict=True):
                target.copy_(tensor)
            graph.replay()
        return output.clone()

    def _capture(self, function: Callable[[Any], Tensor], inputs: Any) -> tuple[Any, Any, Tensor]:
        function(inputs)  # compiling and tuning a kernel cannot happen during a capture
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, torch.cuda.Stream(), "thread_local"):
            output = function(inputs)
        return graph, inputs, output
