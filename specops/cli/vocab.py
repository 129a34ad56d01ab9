"""`specops vocab`: ranks a tokenizer's tokens by how often they occur."""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from specops._files import check_replaceable
from specops._messages import inert, note
from specops.cli import sources
from specops.vocab.ranking import Ranking, id_count, read_fields


def rank_tokens(args: argparse.Namespace) -> None:
    sources.check_output(args.output)
    check_replaceable(args.output, "ranking", read_fields)
    text = sources.Sources(args, "count")
    counts = torch.zeros(id_count(text.tokenizer), dtype=torch.int64)
    Ranking.of(counts, text.tokenizer, args.size)  # refuses a wrong size before the counting
    for batch in text.batches("counting"):
        _count(batch, counts)
    if not counts.any():
        raise ValueError("the text holds none of the tokenizer's tokens")
    ranking = Ranking.of(counts, text.tokenizer, args.size)
    ranking.save(args.output)
    _report(ranking, args.output)


def _count(runs: Iterable[list[int]], counts: Tensor) -> None:
    tokens = torch.tensor(list(itertools.chain.from_iterable(runs)), dtype=torch.int64)
    tokens = tokens[tokens < len(counts)]  # a model may emit an id that only pads its head
    counts.index_add_(0, tokens, torch.ones_like(tokens))


def _report(ranking: Ranking, path: Path) -> None:
    everything, seen = len(ranking.tokens), sum(map(bool, ranking.counts))
    print(inert(f"{sum(ranking.counts):,} tokens counted, {seen:,} different ones of {everything:,}. Wrote {path}"))
    print(f"{'size':>9}  coverage")
    sizes = {2**power for power in range(8, everything.bit_length()) if 2**power >= ranking.special}
    for size in sorted({*sizes, ranking.size, everything}):
        print(f"{size:>9,}  {ranking.coverage(size):>8.2%}" + "  (the file's size)" * (size == ranking.size))
    if seen < ranking.size:
        note(
            "specops: the text has fewer different tokens than that size, so new text will be covered less: count more"
        )
