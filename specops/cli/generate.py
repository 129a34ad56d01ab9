"""`specops generate`: decodes prompts in turn, and shows their text and speed."""

import argparse
import os
import textwrap
from typing import Any

import specops
from specops._messages import note
from specops.cli.display import Printer, Speed, Timer
from specops.cli.drafting import check_drafter_flags, make_drafter
from specops.cli.encoder import Encoder
from specops.cli.options import Options
from specops.cli.prompts import Prompt, read_prompts
from specops.drafters import load_corpus, retrieval
from specops.runtime.loading import check_model_name, load_model


def prompts_of(args: argparse.Namespace) -> list[Prompt]:
    prompts = [*read_prompts(args.prompts)] if args.prompts else [Prompt.of(args.prompt)]
    if not args.prompts and os.path.isfile(args.prompt):
        note(f"specops: {args.prompt} is taken as the prompt itself. To read that file, pass --prompts")
    return prompts


def run(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before the model loads, or failing that, before the first text.
    options = Options.of(args)
    check_drafter_flags([args.drafter], args)
    asked = prompts_of(args)
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, system=args.system, images=args.image, no_split=args.no_split)
    for prompt in asked:
        encoder.encode(prompt)
    corpus = load_corpus(args.corpus, encoder.tokenizer) if args.corpus else None
    model = load_model(args.model, args.device)
    drafter = make_drafter(args.drafter, args, model, encoder.tokenizer)
    decoder = specops.Decoder(
        model, retrieval(corpus, drafter) if corpus else drafter, share=True, tokenizer=encoder.tokenizer
    )

    def stream(number: int, question: Prompt) -> Any:
        encoded, own = encoder.encode(question), options.for_prompt(question, number - 1)
        requests = own.admit(
            decoder, question, encoded.tokens, encoder.limit, images=[encoder.features(encoded, decoder)]
        )
        return ((0, tokens) for request, tokens in decoder.run(requests[:1]) if tokens)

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
