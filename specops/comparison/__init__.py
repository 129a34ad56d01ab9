"""Sets ways of decoding beside plain decoding, on the same requests. `comparison.py` is the one to read."""

from specops.comparison.answer import marked_answer
from specops.comparison.comparison import PLAIN, Comparison, Contender, Round
from specops.comparison.plotting import plot
from specops.comparison.report import as_json, tables, verdict
from specops.comparison.speedup import Speedup
from specops.comparison.stopwatch import Stopwatch
from specops.comparison.texts import Difference

__all__ = [
    "PLAIN",
    "Comparison",
    "Contender",
    "Difference",
    "Round",
    "Speedup",
    "Stopwatch",
    "as_json",
    "marked_answer",
    "plot",
    "tables",
    "verdict",
]
