"""Published ways to decide how much to draft. Each function gives a `Controller`, for `Decoder(controller=...)`."""

from specops.controllers._bandits import exp3, thompson, ucb
from specops.controllers._base import Controller, Level, Outcome, Step
from specops.controllers._budgets import smartspec, specmemo, tetris
from specops.controllers._levels import cape, confidence, opt_tree, specexec, svip
from specops.controllers._limits import Limits

__all__ = [
    "Controller",
    "Level",
    "Limits",
    "Outcome",
    "Step",
    "cape",
    "confidence",
    "exp3",
    "opt_tree",
    "smartspec",
    "specexec",
    "specmemo",
    "svip",
    "tetris",
    "thompson",
    "ucb",
]
