"""Random calls of the sampling ops: awkward layouts, under a random half of the options."""

import random

import torch

from python_tests.ops import cases
from python_tests.ops.cases import FLOATS, INF, NAN, bounds, floats, ints

WAYS = [
    ("fixed", "token"),
    ("with_replacement", "token"),
    ("without_replacement", "token"),
    ("with_replacement", "traversal"),
    ("without_replacement", "traversal"),
    ("with_replacement", "kseq"),
]
ORDERS = ["transformers", "vllm", "sglang"]


def some_of(options, rng):
    return {name: value for name, value in options.items() if rng.random() < 0.5}


def awkward(options, rng):
    """The same values, strided; masks keep their type."""

    def layout(name, value):
        if not isinstance(value, torch.Tensor) or rng.random() < 0.3:
            return value
        if name in ("draft_probs", "draft_logits"):
            return cases.padded_rows(value, rng)
        return (cases.spread if "allowed" in name or "mask" in name else cases.scattered)(value, rng)

    return {name: layout(name, value) for name, value in options.items()}


def random_logits(rows, vocabulary, rng):
    """Logits, and three tokens that are likely in every row."""
    likely = torch.randperm(vocabulary)[:3]
    logits = 2 * torch.randn(rows, vocabulary)
    logits[:, likely] = logits.logsumexp(1, keepdim=True) + torch.randn(rows, len(likely))
    logits[torch.rand(logits.shape) < 0.05] = -INF
    return logits.to(rng.choice(FLOATS)), likely


def random_filters(slots, vocabulary, rng):
    filters = {
        "top_k": ints(rng.choices([0, -1, 1, 2, 7, 7, vocabulary // 2, vocabulary + 1], k=slots)),
        "top_p": floats(rng.choices([1, 0.95, 0.95, 0.8, 0.8, 0.52, 0.1, 0], k=slots)),
        "min_p": floats(rng.choices([0, 0.001, 0.1, 0.1, 1], k=slots)),
    }
    temperature = floats(rng.choices([0, 0.5, 1, 1, 1, 1.5], k=slots))
    return some_of(filters, rng) | dict(temperature=temperature, filter_order=rng.choice(ORDERS))


def random_edits(requests, slots, vocabulary, likely, rng):
    edits = {
        "repetition_penalty": floats(rng.choices([1, 0.8, 1.3], k=slots)),
        "presence_penalty": floats(rng.choices([0, -0.4, 0.7], k=slots)),
        "frequency_penalty": floats(rng.choices([0, -0.2, 0.6], k=slots)),
        "output_counts": (torch.randint(4, (slots, vocabulary)) * (torch.rand(slots, vocabulary) < 0.2)).int(),
        "prompt_mask": torch.randint(-(2**31), 2**31, (slots, -(-vocabulary // 32))).int(),
        "min_tokens": ints(rng.choices([-1, 0, 1, 2, 9], k=requests)),
    }
    edits = some_of(edits, rng)
    if "min_tokens" in edits or rng.random() < 0.5:
        edits["stop_tokens"] = ints([[-1, rng.choice([-1, vocabulary, *likely.tolist()])] for _ in range(slots)])
    if rng.random() < 0.5:
        tokens = torch.randint(-1, vocabulary + 1, (slots, 6)).int()
        tokens[:, 0] = likely[0]
        edits |= dict(bias_tokens=tokens, bias_values=floats([rng.choices([-1.5, 0.25, 2, -INF], k=6) for _ in tokens]))
    return edits


def random_drafts(logits, counts, slot_of, slots, rng):
    """Draft rows near the target's, in one of their forms."""
    rows, vocabulary = logits.shape
    values = logits.float().nan_to_num(0, neginf=0) + torch.randn(rows, vocabulary)
    form, mapped = rng.choice(["probs", "logits", "sparse"]), rng.random() < 0.4
    by_row, others = {}, {}
    if form == "logits":
        floors = values.topk(min(4, vocabulary)).values[:, -1] - 0.01
        floors[torch.rand(rows) < 0.1] = INF
        grammar = cases.pack_bits(torch.rand(rows, vocabulary) < 0.8)
        by_row = some_of(dict(draft_floors=floors, draft_allowed=grammar), rng)
        others = some_of(dict(draft_temperature=floats(rng.choices([0, 0.7, 1, 1.2], k=slots))), rng)
    else:
        values = values.softmax(1) * 3
    if form == "sparse":
        values, tokens = values.topk(min(20, vocabulary))
        tokens[:, 3:][torch.rand(tokens[:, 3:].shape) < 0.2] = rng.choice([-1, vocabulary, int(tokens[0, 0])])
        by_row["draft_tokens"] = tokens.int()
    elif mapped:
        # The drafter lacks a token or half of them, and has columns that no token has.
        kept = rng.choice([vocabulary, vocabulary // 2])
        order = torch.cat([torch.randperm(kept), torch.arange(kept, vocabulary)])
        columns = (order.argsort() - 1).masked_fill(order >= kept, -1)
        values, others["draft_columns"] = values[:, order][:, 1:], columns.int()
    values[torch.rand(values.shape) < 0.02] = NAN
    by_row["draft_logits" if form == "logits" else "draft_probs"] = values.to(rng.choice(FLOATS))
    if rng.random() < 0.4:
        source = torch.full((slots, max(counts)), rows - 1)
        for slot, begin, count in zip(slot_of, bounds(counts).tolist(), counts, strict=False):
            if 0 <= slot < slots:
                source[slot, :count] = torch.arange(begin, begin + count)
        return {name: value[source] for name, value in by_row.items()} | others
    if rng.random() < 0.5:
        others["draft_rows"] = torch.where(torch.rand(rows) < 0.2, -1, torch.arange(rows)).int()
    return by_row | others


def random_call(seed, vocabulary, requests, most_nodes):
    """A call of verify, on trees whose tokens are likely enough for walks to go deep."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    counts = [rng.choice([0, 1, most_nodes, most_nodes]) for _ in range(requests - 1)] + [most_nodes]
    rows, (drawn, rule) = sum(counts) + 1, WAYS[seed % len(WAYS)]
    logits, likely = random_logits(rows, vocabulary, rng)
    logits[-1] = logits[rng.randrange(rows), 0] = NAN
    tokens = likely[torch.randint(len(likely), (rows,))].int()
    tokens[torch.rand(rows) < 0.1] = rng.choice([-1, vocabulary, vocabulary // 2])
    parents = ints([parent for count in counts for parent in cases.random_parents(count, rng)] + [9])

    slots, slot_of, options = requests, range(requests), dict(drawn=drawn, rule=rule)
    if rng.random() < 0.4:
        slots = requests + 3
        slot_of = [*rng.sample(range(-1, slots - 1), requests - 1), slots - 1]
        options["slots"] = ints(slot_of)
    options |= random_filters(slots, vocabulary, rng)
    options |= dict(seeds=torch.randint(-(2**62), 2**62, (slots,)), positions=ints(rng.choices([0, 10**6], k=requests)))
    grammar = cases.pack_bits(torch.rand(rows, vocabulary) < 0.8)
    options |= some_of(dict(allowed=grammar, max_tokens=ints(rng.choices([0, 2, 99, 99, 99], k=requests))), rng)
    if rng.random() < 0.6:
        options |= random_edits(requests, slots, vocabulary, likely, rng)
    if drawn != "fixed":
        options |= random_drafts(logits, counts, slot_of, slots, rng)
    indices = (cases.scattered(tensor, rng) for tensor in (tokens, parents, bounds(counts)))
    return (cases.padded_rows(logits, rng), *indices, rng.choice([3, 8])), awkward(options, rng)


def logprob_options(options):
    """Those of verify's that token_logprobs takes."""
    left_out = ("seeds", "positions", "max_tokens", "drawn", "rule", "draft_")
    return {name: value for name, value in options.items() if not name.startswith(left_out)}


def random_draw(seed, vocabulary, rows):
    """A call of draw_children."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    logits, _ = random_logits(rows, vocabulary, rng)
    logits[rng.randrange(2 * rows) :][:1, 0] = NAN
    slots, tokens, options = rows, vocabulary, dict(drawn=WAYS[seed % 3][0])
    if rng.random() < 0.4:
        slots, options["slots"] = 3, ints(rng.choices([-1, 0, 1, 2, 2], k=rows))
    options |= random_filters(slots, vocabulary, rng) | dict(seeds=torch.randint(-(2**62), 2**62, (slots,)))
    options |= {name: torch.randint(1000, (rows,)).int() for name in ("positions", "nodes", "depths")}
    if rng.random() < 0.5:
        tokens, options["token_ids"] = 2 * vocabulary, torch.randperm(3 * vocabulary)[:vocabulary].int() - 2
    if rng.random() < 0.5:
        options["allowed"] = cases.pack_bits(torch.rand(rows, tokens) < 0.8)
    return (cases.padded_rows(logits, rng), rng.choice([1, 3, 9])), awkward(options, rng)
