"""A pipeline on one machine."""

import os
from collections.abc import Sequence

from specops.pipeline._front import WINDOW, Front, check_shape
from specops.pipeline._setup import check_devices, check_models, make_setups


class Pipeline(Front):
    """Starts a process for each model. Each verifies the drafts of the one before, and none waits for another.

    Args:
        models: names or folders, the smallest first. They share a tokenizer, and the text is the last one's.
        devices: "cpu", "cuda" or "cuda:N": one for all stages, or one for each.
        window: the most drafts that a pass verifies.
        branches: how many of the likeliest corrections a waiting stage drafts for.
        threads: one number for all stages, or one for each. By default they share torch's.
        backend: "gloo", or "nccl" if each stage has a GPU of its own.
        patience: the seconds after which a silent drafting stage is reported, or no longer awaited at the start.
    """

    def __init__(
        self,
        models: Sequence[str | os.PathLike[str]],
        *,
        devices: str | Sequence[str] = "cpu",
        window: int = WINDOW,
        branches: int = 0,
        threads: int | Sequence[int] | None = None,
        backend: str = "gloo",
        patience: float = 10.0,
    ) -> None:
        check_shape(window, branches)
        setups = make_setups(models, devices, threads, backend, patience)
        check_devices(setups)
        self.tokenizer = check_models(setups[-1].models)
        super().__init__(setups, window, branches)
