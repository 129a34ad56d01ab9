"""Runs the user's model on packed trees, with our attention, scans and cache in the place of its own."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from specops._library import MAX_POSITIONS
from specops.runtime import fused, rotary
from specops.runtime.architecture import Architecture, AttentionLayer, position_limit, reread_past, unwrapped
from specops.runtime.float32 import experts, in_float32, natively
from specops.runtime.hooks import KINDS, checked_hooks, global_hooks, user_hooks
from specops.runtime.plan import Plan
from specops.runtime.quantized_layers import QuantizedLinear, is_torchao
from specops.runtime.recurrent import SCANS
from specops.runtime.redirect import Redirects, original, redirected, running
from specops.runtime.routing import HALVES, Route, routed, unless_skipped

NAME = "specops"  # under which transformers finds our attention, masks and experts
MOST_LATENT, MOST_LATENT_KEY = 512, 576  # as in csrc/attention/checks.h


class Scored(NamedTuple):
    """The result of a session's pass. Rows are packed sequence by sequence, in the order given.

    Attributes:
        logits: `[rows, V]`. With `head=False`, it holds the `[rows, H]` states that the LM head would read.
        hidden: `[tokens read, len(hidden), H]`, the hidden states that were asked for, or None.
        plan: The pass's tensors, among them the `tokens`, `parents` and `cu_nodes` that `verify` takes.
    """

    logits: Tensor
    hidden: Tensor | None
    plan: Plan


class Runner:
    """A model as it is now, and the redirects that put it on the ops."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface

        AttentionInterface.register(NAME, lambda *args, **options: running.get().attention(*args, **options))
        AttentionMaskInterface.register(NAME, lambda **options: running.get().mask(**options))
        ExpertsInterface.register(NAME, experts)
        self.model, self.inner, self.architecture = model, unwrapped(model), architecture
        self.device: torch.device = self.inner.device
        self.positions, self.reread_past = position_limit(self.inner.config), reread_past(self.inner.config)
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.configs = [*{id(each.config): each.config for each in self.modules.values() if _has_config(each)}.values()]
        self.layers: defaultdict[nn.Module, list[AttentionLayer]] = defaultdict(list)
        for layer in architecture.layers:
            self.layers[self.modules[layer.module]].append(layer)
        self.latent = {module for module in self.modules.values() if _is_latent(module)}
        self.switching = [module for module in self.modules.values() if rotary.switch_of(module)]
        self.classes = {type(module) for module in self.modules.values()}
        self.is_quantized = QuantizedLinear in self.classes
        names = {base.__module__ for kind in self.classes for base in kind.__mro__}
        self.sources = sources = [
            sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")
        ]

        self.as_in_eval = Redirects()
        for module in self.modules.values():
            if vars(module).get("training"):
                self.as_in_eval.add(module, "training", lambda *_: False)
        self.redirects = Redirects(self.as_in_eval)
        for config in self.configs:
            self.redirects.add(config, "_attn_implementation", lambda *_: NAME)
            if self.device.type == "cpu":
                self.redirects.add(config, "_experts_implementation", lambda *_: NAME)
        scans = [(source, name) for source in sources for name in SCANS if hasattr(source, name)]
        self.has_scans = bool(scans)
        for source, name in scans:
            self.redirects.add(source, name, SCANS[name])
        for module in self.latent:
            self.redirects.add(module, "expand_kv", lambda _, __, latent, rope: (torch.cat([latent, rope], -1), latent))
        for module in self.switching:
            self.redirects.add(module, "forward", rotary.by_own_length)
        for name, module in self.modules.items():
            for kind in KINDS if user_hooks(module) else ():
                self.redirects.add(module, kind, functools.partial(checked_hooks, name, kind))
        self.altered = [name or "the model" for name, module in self.modules.items() if not fused.is_stock(module)]
        self.may_be_compiled = self.altered or any(
            vars(each).get("_compiled_call_impl") for each in self.modules.values()
        )
        # Code that, unlike a module's own hooks, cannot be called again by itself. PEFT's is known to go by row.
        self.wrappers = [name or "the model" for name, module in self.modules.items() if _is_wrapped(module)]
        self.wrappers += ["a global hook"] * any(global_hooks())
        self.checked_rows = 1  # the largest pass that they are known to treat row by row
        self.bare: fused.FusedBody | None = None
        if architecture.fused is not None:
            body = self.modules[architecture.fused]
            self.redirects.add(body, "forward", kernels := fused.BODIES[self.device.type](body))
            self.bare = kernels if fused.is_bare(model) and not self.switching else None

        parts = operator.attrgetter("_modules", "_parameters", "_forward_pre_hooks", "_forward_hooks")
        self._attributes: list[Any] = [*map(vars, self.modules.values())]
        tables = itertools.chain.from_iterable(map(parts, self.modules.values()))
        self._tables = [table for table in tables if isinstance(table, dict)]  # a traced module's are not
        self._tables += [*map(vars, [*self.configs, *sources]), *global_hooks()]
        self._weight = next(model.parameters())
        self._as_bound = self._parts()

    def is_current(self) -> bool:
        """Whether no module, parameter, hook, forward or setting has been replaced. Quick enough for each pass."""
        now = self._parts()
        return len(now) == len(self._as_bound) and all(map(operator.is_, now, self._as_bound))

    def _parts(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))),
            *map(operator.methodcaller("get", "forward"), self._attributes),
            *map(operator.methodcaller("get", "training"), self._attributes),
            *map(fused.class_forward, self.classes),
            self._weight.dtype,
            self._weight.device == self.device,
        ]

    @functools.cached_property
    def head(self) -> Any:
        """Some multimodal models do not name it, and leave that to the language model inside them."""
        for module in self.modules.values():
            head: Any = getattr(module, "get_output_embeddings", lambda: None)()
            if hasattr(head, "weight"):
                if is_torchao(head.weight):
                    raise ValueError(f"torchao has quantised {type(self.inner).__name__}'s LM head, so it cannot draft")
                return head
        raise ValueError(f"{type(self.inner).__name__} has no LM head with a matrix, so it cannot draft")

    @functools.cached_property
    def recorded(self) -> list[Any]:
        """The decoder and the layers that give its `hidden_states`. transformers would leave hooks on them for good."""
        decoder = self.inner.get_decoder()
        kind = getattr(decoder, "can_record_outputs", {}).get("hidden_states")
        kind = getattr(kind, "target_class", kind)
        if not isinstance(kind, type) or self.architecture.fused:
            return []
        return [module for module in decoder.modules() if module is decoder or isinstance(module, kind)]

    @functools.cached_property
    def cache_keyword(self) -> str:
        """Earlier releases of transformers call it otherwise."""
        names = inspect.signature(type(self.inner).forward).parameters
        return "past_key_values" if "past_key_values" in names and "cache" not in names else "cache"

    @functools.cached_property
    def depth(self) -> int:
        return self.inner.config.get_text_config(decoder=True).num_hidden_layers

    @functools.cached_property
    def blocks(self) -> list[dict[str, Any]]:
        """For each attention layer: its decoder layer, and that one's two halves."""
        names = (layer.module for layer in self.architecture.layers)
        pairs = ((self.modules[name.rpartition(".")[0]], self.modules[name]) for name in names)
        return [
            {"layer": layer, "attention": attention, "mlp": getattr(layer, "mlp", None)} for layer, attention in pairs
        ]

    def by_itself(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the model or a part of it with its own attention, though on a CPU still in float32."""
        plain = Pass(self, None)
        plain.redirects = Redirects(self.as_in_eval)
        for config in self.configs if self.device.type == "cpu" else ():
            plain.redirects.add(config, "_experts_implementation", lambda *_: "eager")  # the others gather weights
        with torch.no_grad(), redirected(plain), in_float32(self.device):
            return function(*args, **kwargs)


class _ReachedHead(Exception):
    pass


class Pass:
    """One forward pass. The model gets it as its cache, so a layer that keeps any other state fails loudly."""

    is_compileable, is_sliding, layers = False, (), ()

    def __init__(
        self, runner: Runner, plan: Any, skip: Collection[tuple[int, str]] = (), isolate: bool = False,
        route: Route | None = None,
    ) -> None:  # fmt: skip
        self.runner, self.plan, self.isolate = runner, plan, isolate
        self.redirects = routed(runner, route) if route else runner.redirects
        self.is_bare = bool(runner.bare) and not route
        self.skipped = {runner.blocks[layer][half] for layer, half in skip}
        if None in self.skipped:
            raise ValueError(f"cannot skip an MLP of {type(runner.inner).__name__}: it has no module named mlp")
        self.visits: Counter[nn.Module] = Counter()
        self.scanned = 0
        self.masks: dict[int, tuple[Tensor, Any]] = {}  # that were asked for, by id: each with its function

    @torch.no_grad()
    def run(self, rows: Tensor | None = None, hidden: Sequence[int] = (), head: bool = True) -> Scored:
        logits, states = (self._run_bare if self.is_bare else self._run_model)(rows, bool(hidden), head)
        picked = [states[layer].flatten(0, -3)[0] for layer in hidden]  # of Gemma 3n's several streams, the first
        return Scored(logits, torch.stack(picked, 1) if picked else None, self.plan)

    def _run_bare(self, rows: Tensor | None, keeps_states: bool, head: bool) -> tuple[Tensor, Any]:
        """With nothing of the user's to run, a pass is spared transformers' wrappers: a millisecond, in cold caches."""
        model, plan, body = self.runner.model, self.plan, self.runner.bare
        assert body
        x = model.model.embed_tokens.weight.index_select(0, plan.tokens)
        states = body.run(self, model.model, x, plan.positions[None], keeps_states, None if keeps_states else rows)
        last = states[-1][0, rows] if keeps_states and rows is not None else states[-1][0]
        if not head:
            return last, states
        logits = body.linear(last, model.lm_head.weight)
        return logits.div_(model.config.logits_scaling) if "logits_scaling" in vars(model) else logits, states

    def _run_model(self, rows: Tensor | None, keeps_states: bool, head: bool) -> tuple[Tensor, Any]:
        runner, plan, count = self.runner, self.plan, len(self.plan.tokens)
        for block in runner.blocks if self.skipped else ():
            if {block["attention"], block["mlp"]} <= self.skipped:
                self._replace(block["layer"], lambda _, __, hidden_states, *args, **kwargs: hidden_states)
                continue
            for half in HALVES:
                if block[half] in self.skipped:
                    self._replace(block[half], functools.partial(unless_skipped, half))
        if not head:
            self._replace(runner.head, _stop_at_head)
        states: list[Tensor] = []
        for module in runner.recorded if keeps_states else ():
            self._replace(module, functools.partial(_record, states))
        flags = {"use_cache": False, "return_dict": True, "output_hidden_states": keeps_states and not runner.recorded}
        kept = rows if rows is not None and len(rows) < count else torch.arange(count, device=runner.device)
        options = {"input_ids": plan.tokens[None], "position_ids": plan.positions[None], "logits_to_keep": kept}
        if runner.positions < MAX_POSITIONS and not runner.has_scans:  # OPT and its kin would size one by the cache
            options["attention_mask"] = torch.ones_like(plan.tokens[None])
        with self.running():
            if plan.images:
                embeddings = runner.inner.get_input_embeddings()(options.pop("input_ids"))
                options["inputs_embeds"] = plan.images.put_in(embeddings[0])[None]
            try:
                output = runner.model(**options, **flags, **{runner.cache_keyword: self})
                logits, states = output.logits[0], states or output.hidden_states
            except _ReachedHead as reached:
                logits = reached.args[0][0]
        # A model that does not know `logits_to_keep` gives every row.
        return logits[rows] if rows is not None and len(logits) == count else logits, states

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Meanwhile the model, or any part of it, attends through the plan."""
        with redirected(self), in_float32(self.runner.device):
            yield

    def _replace(self, module: nn.Module, replacement: Callable[..., Any]) -> None:
        if self.redirects is self.runner.redirects:
            self.redirects = Redirects(self.redirects)
        self.redirects.add(module, "__call__", replacement)

    def mask(self, mask_function: Any, **options: Any) -> Tensor:
        """A stand-in, which transformers passes on as it is. Admission has noted what each layer's mask means."""
        with torch.inference_mode(False):  # so that a write to it is counted
            mask = torch.empty(1, 1, 2**24, 2**24, device="meta")
        self.masks[id(mask)] = mask, mask_function
        return mask

    def attention(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        """It gets `[1, heads, T, dim]`, and gives `[1, T, heads, dim]`."""
        if attention_mask is not None and (id(attention_mask) not in self.masks or attention_mask._version):
            raise ValueError("the attention mask is changed after transformers has made it, by its own code or a hook")
        known = {"softcap": options.get("softcap") or 0.0, "sinks": options.get("s_aux")}
        known["scale"] = q.shape[3] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
        if module not in self.runner.latent:
            return self._attend_by_token(module, q, k, v, **known), None
        # MLA: the keys' projection moves to the queries and the values' to the output, so only the latent is cached.
        up = module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1))
        plain = q.shape[3] - k.shape[3] + v.shape[3]
        q = torch.cat([torch.bmm(q[0, ..., :plain], up[:, :plain])[None], q[..., plain:]], 3)
        out = self._attend_by_token(module, q, k, v.shape[3], **known)
        return torch.bmm(out[0].transpose(0, 1), up[:, plain:].mT).transpose(0, 1)[None].contiguous(), None

    @natively
    def _attend_by_token(self, module: nn.Module, *qkv: Any, **options: Any) -> Tensor:
        rows = [each if isinstance(each, int) else _dense_rows(each[0].transpose(0, 1)) for each in qkv]
        self.visits[module] += 1
        return self.attend(self.runner.layers[module][self.visits[module] - 1], *rows, **options)[None]

    def attend(self, layer: AttentionLayer, *qkv: Any, **options: Any) -> Tensor:
        if self.isolate:
            return _isolated(lambda *rows: self.plan.attend(layer, *rows, **options), qkv)
        return self.plan.attend(layer, *qkv, **options)

    @natively
    def scan(self, family: str, shape: Sequence[int], nodes: dict[str, Tensor], **fixed: Any) -> Tensor:
        number, self.scanned = self.scanned, self.scanned + 1
        fixed["state"] = self.plan.cache.state(number, shape)

        def run(*rows: Tensor) -> Tensor:
            return self.plan.scans.scan(number, family, self.plan, dict(zip(nodes, rows, strict=True)), **fixed)

        rows = [*map(_dense_rows, nodes.values())]
        return _isolated(run, rows) if self.isolate else run(*rows)

    # What follows is the part of transformers' `Cache` that attention and the known scans use.

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Models add it to each row's index, to get its position."""
        return self.plan.positions - torch.arange(len(self.plan.positions), device=self.runner.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        return None

    def update_recurrent_state(self, state: Any, *args: Any, **kwargs: Any) -> None:
        if state is not None:
            raise ValueError("it has a recurrence that our scans do not compute")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"it needs more of its cache than keys, values and our scans' states (cache.{name})")


def _stop_at_head(active: Pass, head: nn.Module, hidden_states: Tensor) -> NoReturn:
    raise _ReachedHead(hidden_states)


def _record(states: list[Tensor], active: Pass, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    output = original(type(module).__call__)(module, *args, **kwargs)
    if module is active.runner.recorded[0]:
        states[-1] = output.last_hidden_state
    else:
        states += [*args[: not states], output[0] if isinstance(output, tuple) else output]
    return output


def _dense_rows(rows: Tensor) -> Tensor:
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _isolated(mix: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """A NaN in one node may spoil its whole tree. Here it stays in that node's own row."""
    tensors: Iterator[Tensor] = (each for each in arguments if isinstance(each, Tensor))
    is_bad = torch.stack([~each.isfinite().flatten(1).all(1) for each in tensors]).any(0)
    out = mix(*(each.nan_to_num(0, 0, 0) if isinstance(each, Tensor) else each for each in arguments))
    return out.masked_fill(is_bad.view(-1, *[1] * (out.dim() - 1)), math.nan)


def _is_wrapped(module: nn.Module) -> bool:
    is_known = fused.has_shipped_forward(module) or type(module).__module__.startswith("peft.")
    return "forward" in vars(module) or not is_known


def _has_config(module: Any) -> bool:
    return hasattr(type(getattr(module, "config", None)), "_attn_implementation")


def _is_latent(module: Any) -> bool:
    """With an adapter or a hook on its projection, MLA runs as plain attention: the same text from a larger cache."""
    if not hasattr(type(module), "expand_kv") or not fused.is_plain_linear(getattr(module, "kv_b_proj", None)):
        return False
    latent = module.kv_b_proj.in_features
    return latent <= MOST_LATENT and latent + module.qk_rope_head_dim <= MOST_LATENT_KEY
