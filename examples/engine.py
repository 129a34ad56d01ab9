"""A whole engine on the ops: a Llama, a paged cache, chunked prefill, continuous batching and exact speculation.

python examples/engine.py HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?" "Count to ten in French."
"""

import json
import sys
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import specops

PAGE, CHUNK, MAX_NODES = 16, 256, 32  # tokens in a page, in a prefill chunk and in a tree


class Llama:
    def __init__(self, folder: Path, pages: int, device: str) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.weights = {
            key: each for file in folder.glob("*.safetensors") for key, each in load_file(file, device).items()
        }
        if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError(f"{folder} must hold a Llama with no rotary scaling")
        self.weights.setdefault("lm_head.weight", self.weights["model.embed_tokens.weight"])
        self.dtype = torch.float32 if device == "cpu" else self.weights["lm_head.weight"].dtype
        self.dim = dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = (rope | config).get("rope_theta", 1e4) ** -(torch.arange(0, dim, 2, device=device) / dim)
        heads = len(self.weights["model.layers.0.self_attn.k_proj.weight"]) // dim
        shape = config["num_hidden_layers"], 2, pages, PAGE, heads, dim
        self.caches = torch.empty(shape, dtype=self.dtype, device=device)

    def linear(self, x: Tensor, name: str) -> Tensor:
        product = specops.linear if x.is_cpu else linear  # ours reads 16-bit weights for float32 rows
        return product(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[1:], self.weights[f"{name}.weight"].to(x.dtype), self.config["rms_norm_eps"])

    def __call__(self, trees: specops.Trees, block_table: Tensor) -> Tensor:
        x = self.weights["model.embed_tokens.weight"][trees.tokens].to(self.dtype)
        angles = (trees.positions[:, None, None] * self.frequencies).repeat(1, 1, 2)
        cos, sin, half = angles.cos().to(x.dtype), angles.sin().to(x.dtype), self.dim // 2
        paged = block_table, trees.prefix_lens, trees.cu_nodes
        for index, caches in enumerate(self.caches):
            layer = f"model.layers.{index}"
            normed = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (self.linear(normed, f"{layer}.self_attn.{n}_proj").unflatten(1, (-1, self.dim)) for n in "qkv")
            q, k = (each * cos + torch.cat([-each[..., half:], each[..., :half]], 2) * sin for each in (q, k))
            specops.kv_append(k, v, *caches, *paged)
            attended, _ = specops.tree_attention(q, *caches, *paged, trees.mask, chain=trees.chain)
            x = x + self.linear(attended.flatten(1), f"{layer}.self_attn.o_proj")
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self.linear(silu(gate) * up, f"{layer}.mlp.down_proj")
        logits = x.new_empty(len(x), self.config["vocab_size"])  # of a chunk's rows, only the last is read
        return logits.index_copy_(0, trees.scored, self.linear(self.norm(x[trees.scored], "model.norm"), "lm_head"))


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    seed: int = field(default_factory=lambda: int(torch.randint(2**62, ())))
    output: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in its pages
    pages: list[int] = field(default_factory=list)

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.max_tokens + MAX_NODES) // PAGE)


class Engine:
    def __init__(self, folder: Path, stop_tokens: Collection[int] = (), pages: int = 512, device: str = "cpu") -> None:
        self.model, self.drafter = Llama(folder, pages, device), specops.LookupDrafter(device, MAX_NODES)
        self.stop_tokens, self.device, self.pages, self.free = [*stop_tokens, -1], device, pages, [*range(pages)]
        self.waiting, self.running = deque[Request](), list[Request]()

    def add(self, request: Request) -> None:
        """At any time, also while others run."""
        is_known = all(0 <= token < self.model.config["vocab_size"] for token in request.prompt)
        if not (request.prompt and is_known and request.max_tokens > 0 and 0 <= request.temperature < 1e6):
            raise ValueError("a request needs a prompt of the model's tokens, a new token and a temperature from 0")
        if request.pages_needed > self.pages:
            raise ValueError(f"the request needs {request.pages_needed} pages, and the cache has {self.pages}")
        self.waiting.append(request)

    def run(self) -> Iterator[Request]:
        """Yields each request as it ends."""
        while self.waiting or self.running:
            yield from self.step()

    def step(self) -> list[Request]:
        while self.waiting and self.waiting[0].pages_needed <= len(self.free):
            self.running.append(request := self.waiting.popleft())
            request.pages = [self.free.pop() for _ in range(request.pages_needed)]
        if not self.running:
            return []
        decoding = [each for each in self.running if each.output]
        batch = decoding + [each for each in self.running if not each.output][:1]  # and one chunk of a prompt
        rooms = [each.max_tokens - len(each.output) for each in batch]
        drafts = [*self.drafter.propose(decoding, rooms[: len(decoding)]), specops.Draft()][: len(batch)]
        unread = [each.output[-1:] or each.prompt[each.cached : each.cached + CHUNK] for each in batch]
        trees = specops.pack_trees(unread, drafts, [each.cached for each in batch], self.device)
        width = max(len(each.pages) for each in batch)
        table = self.tensor([each.pages + [0] * (width - len(each.pages)) for each in batch])

        logits = self.model(trees, table)
        tokens, path, lengths, status = specops.verify(
            logits, trees.tokens, trees.parents, trees.cu_nodes, trees.max_len, chain=trees.chain,
            temperature=self.tensor([float(each.temperature) for each in batch]), positions=trees.prefix_lens,
            seeds=self.tensor([each.seed for each in batch]), max_tokens=self.tensor(rooms),
            stop_tokens=self.tensor([self.stop_tokens] * len(batch)),
        )  # fmt: skip
        caches = [*self.model.caches.flatten(0, 1)]
        specops.kv_compact(caches, table, trees.prefix_lens, path, lengths, chain=trees.chain)
        self.drafter.observe(runs := tokens.tolist(), logits)

        ended = []
        for request, read, run, length, state in zip(
            batch, unread, runs, lengths.tolist(), status.tolist(), strict=True
        ):
            request.cached += length if request.output else len(read)
            if request.cached < len(request.prompt):
                continue  # its prompt goes on
            if state < 0:
                raise FloatingPointError("the model's logits hold a NaN")
            if not request.output:
                self.drafter.add(request, request.prompt + run[:1], request.temperature, request.seed)
            request.output += run[:length]
            if state:  # a stop token, or its last
                self.drafter.remove(request)
                self.running.remove(request)
                self.free += request.pages
                ended.append(request)
        return ended

    def tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self.device)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer  # only to turn text into tokens

    name, *questions = sys.argv[1:]
    folder = Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    engine = Engine(folder, [tokenizer.eos_token_id], device="cuda" if torch.cuda.is_available() else "cpu")
    for question in questions:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        engine.add(Request(chat["input_ids"], max_tokens=128))
    for request in engine.run():
        print(tokenizer.decode(request.output, skip_special_tokens=True), end="\n\n")
