"""Medusa- and EAGLE-style drafters, written on the public interface alone. They are examples as much as fixtures."""

import torch

import specops


class Medusa(specops.Drafter):
    """Head i reads the state that gave the request's last token, and guesses the i-th token after it."""

    observed_layers = (-1,)

    def __init__(self, blocks, head, choices):
        """`choices` are paths of ranks, all of one length and padded with -1."""
        self.blocks, self.head, self.choices = blocks, head, torch.tensor(choices, device=head.device)
        self.states = {}

    def observe_hidden(self, requests, states):
        self.states |= {request.index: rows[-1, 0] for request, rows in zip(requests, states, strict=True)}

    def propose(self, requests):
        states = torch.stack([self.states[request.index] for request in requests])
        hidden = torch.stack([states + block(states) for block in self.blocks], 1)
        best = specops.lm_head_topk(hidden.flatten(0, 1), self.head, int(self.choices.max()) + 1)[:2]
        heads = torch.arange(len(self.blocks), device=states.device)
        tokens, logprobs = (each.unflatten(0, hidden.shape[:2])[:, heads, self.choices] for each in best)
        roots = tokens.new_zeros(len(requests), 1)
        merged = specops.tree_merge(
            roots.float(), roots, roots - 1, logprobs.cumsum(2), tokens.where(self.choices >= 0, -1)
        )
        return specops.Draft.unpack(*specops.tree_select(*merged[:3], 64)[:3])


class Eagle(specops.Drafter):
    """One attention layer that predicts the target's next state from a state and the token after it."""

    observed_layers = (-1,)
    POSITIONS = 256

    def __init__(self, model, depth=3, width=3, nodes=12):
        self.embedding, self.head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        size = self.head.shape[1]
        self.fuse, self.qkv = (torch.nn.Linear(i * size, o * size, device=model.device) for i, o in ((2, 1), (1, 3)))
        self.depth, self.width, self.nodes = depth, width, nodes

    def start(self, requests):
        self.caches = self.head.new_full((2, len(requests), self.POSITIONS, 1, self.head.shape[1]), torch.nan)
        self.newest = self.head.new_empty(len(requests), self.head.shape[1])

    def layer(self, states, tokens, table, prefix_lens, stored, cu_nodes, mask):
        x = self.fuse(torch.cat([states, self.embedding[tokens]], 1))
        q, k, v = self.qkv(x)[:, None].chunk(3, 2)
        specops.kv_append(k, v, *self.caches, table, prefix_lens + stored, cu_nodes)
        return x + specops.tree_attention(q, *self.caches, table, prefix_lens, cu_nodes, mask)[0][:, 0]

    def observe_hidden(self, requests, states):
        for request, rows in zip(requests, states, strict=True):
            batch = [[request.index]], [len(request.tokens) - 1 - len(rows)], 0, [0, len(rows)]
            tokens, *batch = (torch.tensor(each, device=rows.device) for each in (request.tokens[-len(rows) :], *batch))
            self.newest[request.index] = self.layer(rows[:, 0], tokens, *batch, None)[-1]

    def propose(self, requests):
        # Position n holds state n with token n + 1, so the root is one place before the last token's.
        table = torch.tensor([[request.index] for request in requests], device=self.head.device)
        prefix_lens = table.new_tensor([len(request.tokens) - 2 for request in requests])
        cu_nodes = torch.arange(len(requests) + 1, device=table.device) * self.width
        zeros = torch.zeros_like(table, dtype=torch.int32)
        tree, hidden = (zeros.float(), zeros, zeros - 1, zeros, zeros + 1), self.newest[table[:, 0]]
        for level in range(1, self.depth + 1):
            stored, width = tree[3].shape[1], self.width * (level < self.depth)
            children = specops.lm_head_topk(hidden, self.head, self.width)[:2]
            *tree, tokens, origins = specops.tree_grow(*tree, *children, width)
            if width:
                hidden = self.layer(hidden[origins], tokens, table, prefix_lens, stored, cu_nodes, tree[4])
        return specops.Draft.unpack(*specops.tree_select(*tree[:3], self.nodes)[:3])
