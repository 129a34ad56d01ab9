"""`make demo`: one model decodes the same prompts three ways."""

import argparse
import textwrap

import torch

import specops
from bench.methods.race import check_texts
from bench.transformers_rival import UNFILTERED, Transformers
from specops import _library
from specops.cli.display import Printer
from specops.cli.main import report_errors
from specops.comparison import PLAIN, Comparison
from specops.runtime.loading import encode, load_model, load_tokenizer

NEW_TOKENS = 96
TRANSFORMERS, TREES = "transformers, float32", "specops, trees"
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


class Shown:
    """A contender that prints its text as it comes, and so does not give way to the others."""

    def __init__(self, name, contender, tokenizer):
        self.name, self.contender, self.tokenizer = name, contender, tokenizer

    def run(self, requests):
        print(f"\n--- {self.name}")
        printer, result = Printer(self.tokenizer), requests[0].result
        if isinstance(self.contender, Transformers):
            self.contender.run(requests, lambda: printer(result.tokens))
        else:
            for _ in self.contender.run(requests):
                printer(result.tokens)
        printer.end()
        print(f"[{result.stats}]")


def demo(name):
    model, tokenizer, original = load_model(name), load_tokenizer(name), load_model(name, dtype=torch.float32)
    others = {TRANSFORMERS: Transformers(original), TREES: specops.Decoder(model, share=True)}
    comparison = Comparison(model, others, warm_up=False, share=True)
    titles = {TRANSFORMERS: TRANSFORMERS, PLAIN: "specops, plain", TREES: TREES}
    comparison.contenders = {key: Shown(title, comparison.contenders[key], tokenizer) for key, title in titles.items()}
    print(f"{name}, greedy, on {torch.get_num_threads()} threads with {_library.active_isa()}")
    for kind, text in PROMPTS.items():
        print(f"\n=== {kind}: {textwrap.shorten(text, 90, placeholder=' ...')}")
        comparison.add_round(comparison.plain.admit([encode(tokenizer, text)], NEW_TOKENS, **UNFILTERED))

    print("\n=== All prompts, after the prefill")
    for key, title in titles.items():
        print(f"{title:24}{comparison.stats(key)}")
    base, plain, trees = (comparison.stats(key).tokens_per_second for key in titles)
    print(f"Kernels gain {plain / base:.1f}x and speculation {trees / plain:.1f}x: {trees / base:.1f}x in all.")
    check_texts(comparison, others)
    has_ties = any(counts["near-tie"] for counts in comparison.texts.values())
    print("The texts part only at near-ties." if has_ties else "All three gave the same tokens.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER")
    raise SystemExit(report_errors(lambda: demo(parser.parse_args().model)))
