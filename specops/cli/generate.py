"""`specops generate`: decodes prompts in turn, and shows their text and speed."""

import argparse
import os
import textwrap
from pathlib import Path
from typing import Any

import specops
from specops._checks import whole_number
from specops._library import MAX_POSITIONS
from specops._messages import note
from specops.cli.arguments import add_encoder_arguments
from specops.cli.display import Printer, Speed, Timer
from specops.cli.encoder import Encoder
from specops.cli.prompts import Prompt, read_prompts
from specops.drafters import load_corpus, retrieval
from specops.dream import DreamDrafter
from specops.dream._storage import holds_drafter
from specops.runtime.loading import check_model_name, load_model, load_tokenizer
from specops.runtime.request import seeds_for
from specops.runtime.sampling import SamplingParams

NAMED_DRAFTERS = {"auto": "auto", "recycle": "recycle", "none": None}


def add_arguments(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="one prompt")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="text with a prompt on each line, or JSON Lines")
    add = command.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a transformers language or vision-language model")
    add("--image", action="append", default=[], type=Path, metavar="FILE", help="for every prompt; may be repeated")
    add("--drafter", default="auto", help="auto (the default), recycle, none, a smaller model, or a trained folder")
    add("--vocab", type=Path, metavar="FILE", help="the tokens that a draft model scores: see `specops vocab`")
    add("--vocab-size", type=int, metavar="N", help="default: the file's")
    add("--match", choices=["tokens", "text"], help="for a draft model with another tokenizer; default: tokens")
    add("--corpus", type=Path, metavar="FILE", help="also draft from this text: see `specops corpus`")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
    add_encoder_arguments(command)
    add_sampling_arguments(command)


def add_sampling_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="0 is off; default: the model's generation config")
    add("--top-p", type=float, metavar="P", help="1 is off; default: the model's generation config")
    add("--min-p", type=float, metavar="P", help="0 is off; default: the model's generation config")
    add("--repetition-penalty", type=float, metavar="R", help="1 is off; default: the model's generation config")
    add("--seed", type=int, help="repeats the samples; default: fresh ones")


def checked_sampling(args: argparse.Namespace) -> SamplingParams:
    sampling = SamplingParams(args.temperature, args.top_k, args.top_p, args.min_p, args.repetition_penalty)
    whole_number("--max-new-tokens", args.max_new_tokens, 0, MAX_POSITIONS)
    if not args.temperature and ((args.top_k or 0) > 1 or args.top_p not in (None, 1) or args.min_p or args.seed):
        note("specops: decoding is greedy, so the other sampling flags do nothing. To sample, pass --temperature")
    return sampling


def prompts_of(args: argparse.Namespace) -> list[Prompt]:
    prompts = [*read_prompts(args.prompts)] if args.prompts else [Prompt.of(args.prompt)]
    if not args.prompts and os.path.isfile(args.prompt):
        note(f"specops: {args.prompt} is taken as the prompt itself. To read that file, pass --prompts")
    return prompts


def make_drafter(args: argparse.Namespace, target: Any, target_tokenizer: Any) -> Any:
    if args.drafter in NAMED_DRAFTERS:
        return NAMED_DRAFTERS[args.drafter]
    if holds_drafter(Path(args.drafter)):
        if args.match:
            raise ValueError(f"--match is for a draft model, and {args.drafter} has its target's tokens")
        if not args.vocab:
            return DreamDrafter(target, args.drafter)
        tokens = specops.load_vocab(args.vocab, target_tokenizer, args.vocab_size)
        return DreamDrafter(target, args.drafter, vocab=tokens)
    model = load_model(args.drafter, args.device)
    try:
        tokenizer = load_tokenizer(args.drafter)
    except ValueError as error:
        note(f"specops: the draft model is taken to share the target's tokenizer, since: {error}")
        tokenizer = target_tokenizer
    vocab = specops.load_vocab(args.vocab, tokenizer, args.vocab_size) if args.vocab else None
    tokenizers = target_tokenizer, tokenizer
    return specops.ModelDrafter(model, vocab=vocab, tokenizers=tokenizers, match=args.match or "tokens")


def run(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before the model loads, or failing that, before the first text.
    sampling = checked_sampling(args)
    if args.drafter in NAMED_DRAFTERS and (args.vocab or args.match):
        raise ValueError("--vocab and --match are for a draft model: name one with --drafter")
    if args.vocab_size is not None and not args.vocab:
        raise ValueError("--vocab-size needs --vocab")
    if args.corpus and args.drafter == "recycle":
        raise ValueError("--drafter recycle replays one fixed tree, so it cannot take --corpus: use auto")
    asked = prompts_of(args)
    seeds = seeds_for(args.seed, len(asked))
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, images=args.image, no_split=args.no_split)
    for prompt in asked:
        encoder.encode(prompt)
    corpus = load_corpus(args.corpus, encoder.tokenizer) if args.corpus else None
    model = load_model(args.model, args.device)
    drafter = make_drafter(args, model, encoder.tokenizer)
    decoder = specops.Decoder(model, retrieval(corpus, drafter) if corpus else drafter, share=True)  # it has one user

    def stream(number: int, question: Prompt) -> Any:
        encoded = encoder.encode(question)
        try:
            tokens, images = encoded.tokens, encoder.features(encoded, decoder)
            return decoder.stream([tokens], args.max_new_tokens, sampling, seed=seeds[number - 1], images=[images])
        except ValueError as error:
            raise ValueError(f"prompt {number}: {str(error).replace('prompts[0]', 'it')}") from None

    # Images are slow to encode and large, so each waits for its turn.
    checked = [None if encoder.images_of(each) else stream(number, each) for number, each in enumerate(asked, 1)]
    total = Speed()
    for number, (question, ready) in enumerate(zip(asked, checked, strict=True), 1):
        if args.prompts:
            note(f"[{number}/{len(asked)}] {textwrap.shorten(question.text, 100, placeholder=' ...')}")
        printer = Printer(encoder.tokenizer)
        timer = Timer(printer).follow(ready or stream(number, question))
        printer.end()
        note(f"[{len(timer.tokens)} tokens: {timer.speed}]")
        total += timer.speed
    if len(asked) > 1:
        note(f"[all {len(asked)} prompts: {total}]")
