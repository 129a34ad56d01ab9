import pytest
import torch

import specops

Q_HEADS, KV_HEADS, DIM, PREFIX, PAGE_SIZE = 32, 8, 128, 4096, 16
GROUP = Q_HEADS // KV_HEADS


# We read bfloat16 from shuffled pages. PyTorch gets dense keys and values, in float32 on a CPU, where that is fastest.
@pytest.mark.parametrize("contender", ["specops", "dense SDPA"])
@pytest.mark.parametrize(("nodes", "target"), [(1, None), (4, 1.5), (32, 1.2)])
def test_tree_attention(race, device, nodes, target, contender):
    torch.manual_seed(0)
    pages = -(-(PREFIX + nodes) // PAGE_SIZE)
    with device:
        caches = torch.randn(2, pages, PAGE_SIZE, KV_HEADS, DIM).bfloat16().unbind()
        q, table = torch.randn(nodes, Q_HEADS, DIM).bfloat16(), torch.randperm(pages)[None]
        prefix_lens, cu_nodes = torch.tensor([PREFIX]), torch.tensor([0, nodes])
        mask, _ = specops.tree_mask((torch.arange(nodes) - 1) // 2, cu_nodes, nodes)
        sees = torch.cat([torch.ones(nodes, PREFIX), mask >> torch.arange(nodes) & 1], 1)

    dense = torch.float32 if device.type == "cpu" else torch.bfloat16
    k, v = (c[table[0]].flatten(0, 1)[: PREFIX + nodes].transpose(0, 1).to(dense).contiguous()[None] for c in caches)
    rows = q.view(nodes, KV_HEADS, GROUP, DIM).transpose(0, 1).reshape(1, KV_HEADS, -1, DIM).to(dense)
    bias = sees.log().repeat_interleave(GROUP, 0).to(dense)
    jobs = {
        "specops": lambda: specops.tree_attention(q, *caches, table, prefix_lens, cu_nodes, mask)[0],
        "dense SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(rows, k, v, bias),
    }
    race(f"tree_attention, prefix 4,096, {nodes} nodes", contender, jobs[contender], target)
    expected = jobs["dense SDPA"]().view(KV_HEADS, nodes, GROUP, DIM).transpose(0, 1).reshape(q.shape)
    torch.testing.assert_close(jobs["specops"]().float(), expected.float(), atol=2e-3, rtol=2e-2)
