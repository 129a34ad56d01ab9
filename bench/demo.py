"""`make demo`: one model decodes the same prompts three ways."""

import argparse
import textwrap

import torch

from bench.ways import NEAR_TIE, by_specops, by_transformers, gap_at_first_difference
from specops import _library
from specops.cli.display import Printer, Speed, Timer
from specops.cli.main import report_errors
from specops.runtime.loading import encode, load_model, load_tokenizer

NEW_TOKENS = 96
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


def demo(name):
    model, tokenizer, original = load_model(name), load_tokenizer(name), load_model(name, dtype=torch.float32)
    ways = {
        "transformers, float32": by_transformers(original),
        "specops, plain": by_specops(model, None),
        "specops, trees": by_specops(model, "auto"),
    }
    print(f"{name}, greedy, on {torch.get_num_threads()} threads with {_library.active_isa()}")
    totals, differences = dict.fromkeys(ways, Speed()), []
    for kind, text in PROMPTS.items():
        print(f"\n=== {kind}: {textwrap.shorten(text, 90, placeholder=' ...')}")
        prompt, expected = encode(tokenizer, text), None
        for way, decode in ways.items():
            print(f"\n--- {way}")
            printer = Printer(tokenizer)
            timer = decode([prompt], NEW_TOKENS, Timer(printer))
            printer.end()
            print(f"[{timer.speed}]")
            totals[way] += timer.speed
            expected = expected or timer.tokens
            if (gap := gap_at_first_difference(original, prompt, expected, timer.tokens)) is not None:
                differences.append(gap)

    print("\n=== All prompts, after the prefill")
    for way, speed in totals.items():
        print(f"{way:24}{speed}")
    if all(speed.steps for speed in totals.values()):
        base, plain, trees = (speed.rate for speed in totals.values())
        print(f"Kernels gain {plain / base:.1f}x and speculation {trees / plain:.1f}x: {trees / base:.1f}x in all.")
    if not all(gap < NEAR_TIE for gap in differences):
        raise ValueError(f"the texts differ, at logit gaps of {differences}")
    print(f"The texts part only at ties, within {NEAR_TIE}." if differences else "All three gave the same tokens.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER")
    raise SystemExit(report_errors(lambda: demo(parser.parse_args().model)))
