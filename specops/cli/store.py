"""`specops corpus`: encodes text into the file that retrieval drafts from."""

import argparse
import itertools
from pathlib import Path

from specops._messages import inert
from specops.cli import sources
from specops.drafters.corpus_file import read_header, save_corpus


def store_corpus(args: argparse.Namespace) -> None:
    sources.check_output(args.output, "corpus", _header_of)
    text = sources.Sources(args, "store")
    count = save_corpus(args.output, itertools.chain.from_iterable(text.batches("encoding")), text.tokenizer)
    print(inert(f"{count:,} tokens stored. Wrote {args.output}"))


def _header_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return read_header(file, path)[0]
