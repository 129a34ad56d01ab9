"""`specops corpus`: encodes text into the file that retrieval drafts from."""

import argparse
import itertools

from specops._messages import inert
from specops.cli import sources
from specops.drafters.corpus_file import check_corpus_path, save_corpus


def store_corpus(args: argparse.Namespace) -> None:
    sources.check_output(args.output)
    check_corpus_path(args.output)
    text = sources.Sources(args, "store")
    count = save_corpus(args.output, itertools.chain.from_iterable(text.batches("encoding")), text.tokenizer)
    print(inert(f"{count:,} tokens stored. Wrote {args.output}"))
