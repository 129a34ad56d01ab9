"""The reference loop, and its drafters. `decoder.py` is the one to read."""

from specops.decoding.decoder import Decoder, Generation
from specops.decoding.drafter import Draft, Drafter

__all__ = ["Decoder", "Draft", "Drafter", "Generation"]
