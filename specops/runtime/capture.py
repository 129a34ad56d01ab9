"""Captures a function as a CUDA graph, after a rehearsal that shows whether it can be."""

import contextlib
import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

WAITED = "called a synchronizing CUDA operation"  # torch's warning

_lock = threading.Lock()  # the warnings, the debug mode and the collector belong to the whole process


class CannotCapture(Exception):
    """Its text is the reason, for users to read."""


class Capturer:
    """Its graphs share their memory, so a replay may overwrite the results of any other. They are dropped together.

    Nothing runs on its stream but captures. So cuBLAS's workspace, which torch may free with any graph of a stream,
    lies in that memory too.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()  # during a capture, the allocator cannot take back what a prefill has left

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """The graph, and the function's results, which each replay fills. The function must bear repeating."""
        with _lock, torch.cuda.device(self.device):
            # torch recovers badly from a failed capture, so waits are found before. A first call may wait for a setup.
            if _first_wait(function) and (place := _first_wait(function)):
                raise CannotCapture(f"the model's forward waits for the GPU, at {place}")
            graph = torch.cuda.CUDAGraph()
            # Not `torch.cuda.graph`, which waits and empties the allocator's cache for each graph.
            with _without_collector(), torch.cuda.stream(self.stream):
                graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")
                try:
                    results = function()
                finally:
                    graph.capture_end()
        return graph, results


def _first_wait(function: Callable[[], Any]) -> str | None:
    """Runs it, and gives the file and line where it first waited for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return next((f"{os.path.basename(it.filename)}:{it.lineno}" for it in caught if WAITED in str(it.message)), None)


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Destroying an old graph would break the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
