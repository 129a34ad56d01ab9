"""Makes the drafter that the command line names."""

import argparse
from collections.abc import Sequence
from typing import Any

import specops
from specops._messages import note
from specops.drafters import quantized_self
from specops.drafters.published.loader import is_drafter
from specops.runtime.loading import load_model, load_tokenizer

NAMED_DRAFTERS = {"auto": "auto", "recycle": "recycle", "none": None}


def check_drafter_flags(names: Sequence[str], args: argparse.Namespace) -> None:
    if all(name in NAMED_DRAFTERS for name in names) and (args.vocab or args.match):
        raise ValueError("--vocab and --match are for a draft model: name one with --drafter")
    if args.match and all(name in (*NAMED_DRAFTERS, "self") for name in names):
        raise ValueError("--match is for a draft model with another tokenizer: name one with --drafter")
    if args.weights and "self" in names:
        raise ValueError("--drafter self keeps the model's own text, and --weights changes it: pass only one")
    if args.vocab_size is not None and not args.vocab:
        raise ValueError("--vocab-size needs --vocab")
    if args.corpus and "recycle" in names:
        raise ValueError("--drafter recycle replays one fixed tree, so it cannot take --corpus: use auto")


def make_drafter(name: str, args: argparse.Namespace, target: Any, target_tokenizer: Any) -> Any:
    """What `Decoder` takes. `--corpus` is the caller's to add, as it can be refused before the model loads."""
    if name == "self":
        return quantized_self(target, vocab=_vocab(args, target, target_tokenizer) if args.vocab else None)
    if name in NAMED_DRAFTERS:
        return NAMED_DRAFTERS[name]
    if name == "mtp" or is_drafter(name):
        if args.match:
            raise ValueError(f"--match is for a draft model, and {name} has its target's tokens")
        options = {"vocab": _vocab(args, target, target_tokenizer)} if args.vocab else {}
        return specops.load_drafter(name, target, weights=args.weights or "auto", **options)
    model = load_model(name, args.device, weights=args.weights)
    try:
        tokenizer = load_tokenizer(name)
    except ValueError as error:
        note(f"specops: the draft model is taken to share the target's tokenizer, since: {error}")
        tokenizer = target_tokenizer
    vocab = _vocab(args, model, tokenizer) if args.vocab else None
    tokenizers = target_tokenizer, tokenizer
    return specops.ModelDrafter(model, vocab=vocab, tokenizers=tokenizers, match=args.match or "tokens")


def _vocab(args: argparse.Namespace, model: Any, tokenizer: Any) -> Any:
    """A tokenizer may have tokens that its model lacks, and so can never draft."""
    tokens = specops.load_vocab(args.vocab, tokenizer, args.vocab_size)
    return tokens[tokens < model.config.get_text_config(decoder=True).vocab_size]
