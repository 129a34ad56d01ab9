"""`make demo`: one model decodes the same prompts three ways."""

import argparse
import textwrap

import torch

import specops
from bench.transformers_rival import UNFILTERED, Transformers, at_its_best, check_greedy_texts
from specops import _library
from specops.cli.display import Printer
from specops.cli.main import report_errors
from specops.runtime.loading import encode, load_model, load_tokenizer

NEW_TOKENS = 96
SHORT = 12  # tokens for transformers without lookup, whose rate is steady
PLAIN = "specops, plain"
PROMPTS = {
    "open question": "Why do leaves change colour in autumn?",
    "arithmetic": "A bakery sells 14 loaves an hour for 6 hours, at 3 dollars a loaf. Flour costs it 45 dollars a day. "
    "How much is left at the end of the day? Work step by step.",
    "summary": "Summarise this note.\n\nThe town library will close for repairs on the third of March and reopen on "
    "the first of May. The roof over the reading room has leaked since the winter storms, and the heating must be "
    "replaced. While it is closed, books can be returned at the post office, and no late fees will be charged. The "
    "children's story hour moves to the school gym on Saturday mornings.",
    "code edit": "Rename the variable `t` to `total` in this function.\n\n```python\ndef mean_price(orders):\n"
    '    t = 0\n    count = 0\n    for order in orders:\n        if order["status"] == "paid":\n'
    '            t += order["price"] * order["quantity"]\n            count += order["quantity"]\n'
    "    return t / count if count else 0.0\n```",
}


def show(title, contender, request, tokenizer):
    """Decodes the request, and prints its text as it comes."""
    print(f"\n--- {title}")
    printer, result = Printer(tokenizer), request.result
    if isinstance(contender, Transformers):
        contender.run([request], lambda: printer(result.tokens))
    else:
        for _ in contender.run([request]):
            printer(result.tokens)
    printer.end()
    print(f"[{result.stats}]")


def fastest_exact(model):
    """Its title, and its decoder."""
    try:
        return 'specops, "self"', specops.Decoder(model, "self")
    except ValueError as refusal:
        print(f'"auto" stands in for "self": {refusal}')
        return 'specops, "auto"', specops.Decoder(model, "auto")


def demo(name):
    model, tokenizer, rivals = load_model(name), load_tokenizer(name), at_its_best(name, "cpu", SHORT)
    plain, (unseen, lookup) = specops.Decoder(model, None), rivals
    trees, decoder = fastest_exact(model)
    contenders = rivals | {PLAIN: plain, trees: decoder}
    prompts, results = [encode(tokenizer, text) for text in PROMPTS.values()], {title: [] for title in contenders}
    print(f"{name}, greedy, on {torch.get_num_threads()} threads with {_library.active_isa()}")
    for (kind, text), prompt in zip(PROMPTS.items(), prompts, strict=True):
        print(f"\n=== {kind}: {textwrap.shorten(text, 90, placeholder=' ...')}")
        for title, contender in contenders.items():
            (request,) = plain.admit([prompt], NEW_TOKENS, **UNFILTERED)
            if title == unseen:
                contender.run([request])
            else:
                show(title, contender, request, tokenizer)
            results[title].append(request.result)

    print("\n=== All prompts, after the prefill")
    stats = {title: sum(result.stats for result in own) for title, own in results.items()}
    for title, own in stats.items():
        print(f"{title:{max(map(len, stats)) + 2}}{own}")
    best = max(stats[title].tokens_per_second for title in rivals)
    kernels, both = (stats[title].tokens_per_second / best for title in (PLAIN, trees))
    print(f"Over transformers' fastest, kernels gain {kernels:.1f}x, and with speculation {both:.1f}x.")
    texts = {title: [tuple(result.tokens) for result in own] for title, own in results.items()}
    check_greedy_texts(
        name, {pair for title in (PLAIN, trees) for pair in zip(map(tuple, prompts), texts[title], strict=True)}
    )
    if other := sum(ours != theirs for ours, theirs in zip(texts[PLAIN], texts[lookup], strict=True)):
        print(f"With its rounding, {lookup} gave another text for {other} of the {len(prompts)} prompts.")
    print("Ours are exactly the greedy tokens of transformers in float32.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER")
    raise SystemExit(report_errors(lambda: demo(parser.parse_args().model)))
