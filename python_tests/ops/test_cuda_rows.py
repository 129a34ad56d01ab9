"""How the CUDA sampling kernels read a row: held in a cluster's shared memory, streamed by one block, or as a list."""

import pytest
import torch

import specops
from python_tests.ops.cases import FLOATS, INF, NAN, VOCABULARY, bounds, ints
from python_tests.ops.sampling_cases import ORDERS, logprob_options, random_call, random_draw
from specops._library import native
from specops.reference import noise

HOLDS = dict(arch=90, multiprocessors=132)
STREAMS = dict(arch=86, multiprocessors=1)  # any row of over 32,768 columns, and shorter ones if they are rewritten


def sampling(rows=1, **filters):
    options = dict(temperature=torch.ones(rows), seeds=torch.arange(rows), positions=ints([0] * rows))
    return options | {name: torch.tensor([value] * rows) for name, value in filters.items()}


def first_tokens(logits, **options):
    roots = ints([-1] * len(logits))
    return specops.verify(logits, roots, roots, bounds([1] * len(logits)), 1, **options)[0]


def reads(shim, chip, logits, **options):
    """The most times that verify fetches any one logit from global memory. It must give the CPU's token.

    A pass is a sweep over all of a row's columns. A block that streams the row fetches it anew for each, so there this
    counts the passes. A cluster makes the same ones, over shared memory.
    """
    shim.configure(enabled=False)
    expected = first_tokens(logits, **options)
    shim.configure(**chip)
    native.shim_count_copies()
    assert torch.equal(first_tokens(logits, **options), expected)
    return native.shim_most_copies()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("top_p", [0.9, 0.2])
def test_top_k_with_top_p_takes_two_passes_and_sglangs_order_three(shim, dtype, order, top_p):
    logits, options = (2 * torch.randn(1, VOCABULARY)).to(dtype), sampling(top_k=50, top_p=top_p)
    assert reads(shim, STREAMS, logits, **options, filter_order=order) == (3 if order == "sglang" else 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", ["logits", "logprobs"])
@pytest.mark.parametrize(("top_k", "most"), [(2, 2), (224, 2), (225, 4), (1000, 4), (1900, 4)])
def test_any_top_k_that_fits_a_list_takes_at_most_four_passes_with_top_p(shim, dtype, form, top_k, most):
    logits = 2 * torch.randn(1, VOCABULARY)
    logits = logits.log_softmax(1) if form == "logprobs" else logits
    assert 2 <= reads(shim, STREAMS, logits.to(dtype), **sampling(top_k=top_k, top_p=0.9)) <= most


@pytest.mark.parametrize(("options", "passes"), [({}, 1), (sampling(), 2), (sampling(top_p=0.999), 3)])
def test_the_passes_without_top_k(shim, options, passes):
    assert reads(shim, STREAMS, torch.randn(1, VOCABULARY).bfloat16(), **options) == passes


@pytest.mark.parametrize("arch", [90, 120])
def test_a_cluster_reads_a_row_from_global_memory_once(shim, arch):
    logits = torch.randn(1, VOCABULARY).bfloat16()
    assert reads(shim, HOLDS | dict(arch=arch), logits, **sampling(top_k=50, top_p=0.9)) == 1


def crowded(vocabulary):
    """The likely tokens lie side by side, so that few of the row's parts have any, and one block has most."""
    return torch.randn(vocabulary) + 9 * (torch.arange(vocabulary) < 300)


ROWS = {
    "normal": torch.randn,
    "negative": lambda vocabulary: torch.randn(vocabulary) - 100,
    "crowded": crowded,
    "tied": lambda vocabulary: torch.randint(-1, 2, (vocabulary,)).float(),  # too many for a list
}


@pytest.mark.parametrize(
    ("row", "dtype", "top_k", "top_p"),
    [
        ("normal", torch.bfloat16, 50, 0.9),
        ("normal", torch.float32, 2048, 0.9),
        ("normal", torch.float32, 2049, 0.9),
        ("normal", torch.float16, 30000, 1.0),
        ("normal", torch.float32, 0, 0.99),
        ("negative", torch.float16, 200, 0.5),
        ("crowded", torch.float32, 200, 0.9),
        ("tied", torch.bfloat16, 50, 0.9),
    ],
)
def test_every_size_of_team_gives_the_same_bits_and_the_cpus_floor(shim, row, dtype, top_k, top_p):
    logits, zero = ROWS[row](34000).to(dtype)[None], ints([0])
    options = sampling(top_k=top_k, top_p=top_p) | dict(drawn="without_replacement", nodes=zero, depths=zero)
    results = []
    for chip in (dict(enabled=False), STREAMS, dict(multiprocessors=2), HOLDS):
        shim.configure(**chip)
        results.append(specops.draw_children(logits, 3, **options))
    cpu, alone, *clusters = results
    torch.testing.assert_close(alone, cpu)
    assert torch.equal(alone[2], cpu[2])
    torch.testing.assert_close(clusters, [alone] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("chip", [STREAMS, dict(arch=120, multiprocessors=2)], ids=["alone", "clusters"])
def test_random_calls_on_long_rows_give_the_cpus_results(shim, chip, seed):
    (logits, tokens, parents, cu_nodes, max_len), options = random_call(seed, 17000 + seed % 2 * 3, 2, 3)
    draw, draw_options = random_draw(seed, 17000, 2)
    shared = {name: options[name] for name in ("temperature", "top_k", "top_p", "allowed", "slots") if name in options}
    results = []
    for settings in (dict(enabled=False), chip):
        shim.configure(**settings, seed=seed)
        emitted = specops.verify(logits, tokens, parents, cu_nodes, max_len, **options)
        scored = specops.token_logprobs(logits, cu_nodes, *emitted[:3], 2, **logprob_options(options))
        stats = specops.token_stats(logits, tokens, parents, cu_nodes, **shared)
        results.append((emitted, scored, stats, specops.draw_children(*draw, **draw_options)))
    torch.testing.assert_close(*results, equal_nan=True, rtol=1e-4, atol=1e-4)


def assert_as_on_the_cpu(shim, run, chips=(dict(arch=80), dict(multiprocessors=2))):
    """By single blocks and by clusters. Gives the CPU's result."""
    shim.configure(enabled=False)
    expected = run()
    for chip in chips:
        shim.configure(**chip)
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    return expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_peak_is_the_first_of_its_ties_and_a_nan_anywhere_spoils_it(shim, dtype):
    later = 2048  # the same thread's next group, in a single block
    logits = torch.full((20, 3 * later), -1.0)
    for i in range(8):
        logits[i, later + i : later + 8] = logits[i, 2 * later] = 2
        logits[8 + i, i], logits[8 + i, later] = NAN, INF
    logits[16, 3], logits[16, 5] = -0.0, 0.0
    logits[17, [6, later]] = INF
    logits[18], logits[19] = -INF, -INF
    logits[19, -1] = torch.finfo(dtype).min
    tokens = assert_as_on_the_cpu(shim, lambda: first_tokens(logits.to(dtype)))
    assert tokens.flatten().tolist() == [*range(later, later + 8), *[-1] * 8, 3, 6, -1, 3 * later - 1]


@pytest.mark.parametrize(("seed", "token", "bits"), [(152994, 1402, 0), (934206, 3047, 2**32 - 1)])
def test_a_draw_finds_the_tokens_with_the_most_and_the_least_noise(shim, seed, token, bits):
    key = noise.stream_key(seed, 0, 0, 0)
    assert noise.token_bits(key, torch.tensor(token)) == bits
    gumbel = noise.gumbel(key, torch.arange(4096)).float()
    # The token wins by a little, beside one that is likelier if its noise is the most, and luckier if it is the least.
    logits = torch.full((1, 4096), -INF)
    for column, score in ((token, 0.01), (token ^ 1, -1), (0, 0)):
        logits[0, column] = score - gumbel[column]
    options = sampling() | dict(seeds=torch.tensor([seed]))
    assert assert_as_on_the_cpu(shim, lambda: first_tokens(logits, **options)) == token


def with_few(values, rest=-INF):
    row = torch.full((4096,), rest)
    row[torch.randperm(4096)[: len(values)]] = torch.as_tensor(values)
    return row


def one_more_than_a_blocks_threads():
    """257 logits in 33 groups, of 17 threads. Whichever is listed last ends a group, and so is among the best 33."""
    groups = torch.full((2, 256, 8), -INF)
    groups[:, :16], groups[:, :16, -1], groups[0, 16, -1] = 1, 2, 2
    return groups.flatten()


EDGE_ROWS = {
    "normal": lambda dtype: torch.randn(4096),
    "too few": lambda dtype: with_few([1.0, -2, 3]),
    "infinite": lambda dtype: with_few([INF] * 40, 0.0),
    "far apart": lambda dtype: with_few(torch.finfo(dtype).max * torch.tensor([1, 0, *[-1] * 40])),
    "subnormal": lambda dtype: with_few(torch.finfo(dtype).tiny / 64 * torch.arange(-40, 4), -1.0),
    "a tie for each thread": lambda dtype: with_few([2.0, *[1] * 255], 0.0),
    "a longer list": lambda dtype: one_more_than_a_blocks_threads(),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("row", EDGE_ROWS)
def test_top_k_leaves_the_cpus_floor_at_the_edges(shim, row, dtype):
    logits, zeros = EDGE_ROWS[row](dtype).to(dtype).expand(2, -1), ints([0, 0])
    options = sampling(2, top_k=33) | dict(min_p=torch.tensor([0, 0.5]), drawn="without_replacement", nodes=zeros)
    assert_as_on_the_cpu(shim, lambda: specops.draw_children(logits, 2, **options)[::2])


@pytest.mark.parametrize("k", [1, 5, 40])
@pytest.mark.parametrize(
    "options",
    [{}, sampling(), sampling(min_p=0.2), sampling(temperature=1e-6), sampling(temperature=1e-37)],
    ids=["greedy", "sampled", "min-p", "cold", "scores overflow"],
)
def test_the_bound_from_a_blocks_tops_loses_no_child(shim, k, options):
    scale = 1000 if options and options["temperature"] < 1e-30 else 1
    logits, keys = (scale * torch.randn(1, 4096)).bfloat16(), dict(depths=ints([0])) if options else {}
    assert_as_on_the_cpu(shim, lambda: specops.draw_children(logits, k, **options, **keys)[0])
