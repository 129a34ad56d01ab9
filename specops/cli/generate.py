"""`specops generate`: decodes prompts with one model and a drafter."""

import argparse

import specops
from specops._checks import whole_number
from specops.cli.drafting import check_drafter_flags, make_drafter
from specops.cli.encoder import Encoder
from specops.cli.flags import BATCH_SIZES
from specops.cli.images import read_image
from specops.cli.job import open_job
from specops.cli.options import Options
from specops.drafters import load_corpus, retrieval
from specops.runtime.loading import check_model_name, load_model

MAX_BATCH_SIZE = 4096


def run(args: argparse.Namespace) -> int:
    options, batch_size = Options.of(args), _batch_size(args)
    check_drafter_flags([args.drafter], args)
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, system=args.system, images=args.image, no_split=args.no_split)
    for path in args.image:  # or every prompt would fail on it
        read_image(path)
    corpus = load_corpus(args.corpus, encoder.tokenizer) if args.corpus else None
    with open_job(args, options, encoder) as job:
        if job.upcoming(1):
            model = load_model(args.model, args.device, weights=args.weights)
            drafter = make_drafter(args.drafter, args, model, encoder.tokenizer)
            drafter = retrieval(corpus, drafter) if corpus else drafter
            # All prompts are one user's, so what the drafter learns from one may serve the rest.
            decoder = specops.Decoder(model, drafter, share=True, tokenizer=encoder.tokenizer, max_batch=batch_size)
            job.run(decoder, batch_size)
    return job.status


def _batch_size(args: argparse.Namespace) -> int:
    """A text that is being watched comes fastest by itself."""
    if args.batch_size is not None:
        return whole_number("--batch-size", args.batch_size, 1, MAX_BATCH_SIZE)
    return BATCH_SIZES[args.device] if args.output else min(args.n or 1, BATCH_SIZES[args.device])
