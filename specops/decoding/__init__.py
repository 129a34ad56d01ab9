"""`Decoder`: admits requests, steps until they end, and frees them. `decoder.py` is the one to read."""

from specops.decoding.decoder import Decoder
from specops.decoding.planning import measure_drafter, plan_tree
from specops.runtime.result import Generation

__all__ = ["Decoder", "Generation", "measure_drafter", "plan_tree"]
