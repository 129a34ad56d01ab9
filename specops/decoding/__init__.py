"""The reference loop, and its drafters. `decoder.py` is the one to read."""

from specops.decoding.decoder import Decoder, Generation
from specops.decoding.drafter import Draft, Drafter
from specops.decoding.model_drafter import ModelDrafter
from specops.decoding.planning import measure_drafter, plan_tree

__all__ = ["Decoder", "Draft", "Drafter", "Generation", "ModelDrafter", "measure_drafter", "plan_tree"]
