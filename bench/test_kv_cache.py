import pytest
import torch

import specops

REQUESTS, PAGE_SIZE, HEADS, DIM, PAGES_EACH, PREFIX = 8, 16, 8, 128, 4, 21


def paged(device, count):
    """Caches, their flat views, the batch's table and prefixes, and the flat slots of each request's nodes."""
    torch.manual_seed(0)
    with device:
        caches = [torch.randn(REQUESTS * PAGES_EACH, PAGE_SIZE, HEADS, DIM).bfloat16() for _ in range(count)]
        table = torch.randperm(REQUESTS * PAGES_EACH).view(REQUESTS, -1)
        positions = PREFIX + torch.arange(32)
        slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        return caches, [cache.flatten(0, 1) for cache in caches], (table, torch.full((REQUESTS,), PREFIX)), slots


@pytest.mark.parametrize("contender", ["specops", "indexing", "index_copy_", "index_copy_ of int64"])
def test_kv_compact(race, device, contender):
    caches, flat, batch, slots = paged(device, 2 * 32)
    path = torch.tensor([0, 5, 9, 14, 27], device=device)
    paths, lengths = path.repeat(REQUESTS, 1), torch.full((REQUESTS,), 5, device=device)
    sources, targets = slots[:, path[1:]].flatten(), slots[:, 1:5].flatten()
    words = [cache.view(torch.int64) for cache in flat]
    jobs = {
        "specops": lambda: specops.kv_compact(caches, *batch, paths, lengths),
        "indexing": lambda: [cache.index_put_((targets,), cache[sources]) for cache in flat],
        "index_copy_": lambda: [cache.index_copy_(0, targets, cache.index_select(0, sources)) for cache in flat],
        "index_copy_ of int64": lambda: [c.index_copy_(0, targets, c.index_select(0, sources)) for c in words],
    }
    race("kv_compact, 32 layers, 8 requests, 4 moves", contender, jobs[contender], 3)
    assert all(torch.equal(cache[targets], cache[sources]) for cache in flat)


@pytest.mark.parametrize("contender", ["specops", "index_copy_"])
def test_kv_append(race, device, contender):
    caches, flat, batch, slots = paged(device, 2)
    rows = torch.randn(2, slots.numel(), HEADS, DIM, device=device).bfloat16().unbind()
    cu_nodes, slots = torch.arange(REQUESTS + 1, device=device) * 32, slots.flatten()
    jobs = {
        "specops": lambda: specops.kv_append(*rows, *caches, *batch, cu_nodes),
        "index_copy_": lambda: [cache.index_copy_(0, slots, new) for cache, new in zip(flat, rows, strict=True)],
    }
    race("kv_append, 8 x 32 nodes", contender, jobs[contender])
    assert torch.equal(flat[1][slots], rows[1])
