"""`Decoder`: admits requests, steps until they end, and frees them. `decoder.py` is the one to read."""

from specops.decoding.decoder import Decoder
from specops.decoding.planning import measure_drafter, plan_tree
from specops.runtime.result import Generation
from specops.runtime.stats import Stats

__all__ = ["Decoder", "Generation", "Stats", "measure_drafter", "plan_tree"]
