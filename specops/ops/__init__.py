"""One module a family of ops. Each enters its own in the table: see `_table.op_from_fake`."""

# All at once, as the compiler's rules are made from the whole table.
from specops.ops import (  # noqa: F401, I001
    attention, candidates, conv, delta, engines, experts, kv_cache, layers, linear, lm_head, loss, mass, quantized,
    relaxed, sampling, ssm, tree, verify, weights,
)  # fmt: skip
