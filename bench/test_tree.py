import pytest
import torch

import specops

REQUESTS, NODES = 8, 32


def by_doubling(parents, own_bits):
    """Pointer jumping, with each root as its own parent."""
    mask = own_bits
    for _ in range((NODES - 1).bit_length()):
        mask, parents = mask | mask.gather(1, parents), parents.gather(1, parents)
    return mask


@pytest.mark.parametrize("contender", ["specops", "pointer jumping"])
def test_tree_mask(race, device, contender):
    with device:
        parents = ((torch.arange(NODES) - 1) // 2).repeat(REQUESTS, 1)
        own_bits, cu_nodes = (1 << torch.arange(NODES)).int().repeat(REQUESTS, 1), torch.arange(REQUESTS + 1) * NODES
    packed, rooted = parents.flatten(), parents.clamp(min=0)
    jobs = {
        "specops": lambda: specops.tree_mask(packed, cu_nodes, NODES)[0],
        "pointer jumping": lambda: by_doubling(rooted, own_bits),
    }
    mask = race("tree_mask, 8 x 32 nodes", contender, jobs[contender])
    assert torch.equal(mask.flatten(), specops.reference.tree_mask(packed, cu_nodes, NODES)[0].flatten())
