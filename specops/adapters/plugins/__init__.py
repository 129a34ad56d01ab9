"""Puts our kernels in the place of an engine's, with no edit to its source. `_specops_plugins.py` turns them on."""

from specops.adapters.plugins._plugin import Plugin

VLLM, SGLANG = Plugin("vLLM", "0.36"), Plugin("SGLang", "1.0")
