"""The engines' entry points. They load every installed plugin, so specops is imported only if it is asked for."""

import os

SWITCH = "SPECOPS_PLUGIN"


def vllm() -> None:
    _install("vllm")


def sglang() -> None:
    try:
        _install("sglang")
    except Exception as error:  # SGLang would log this, and serve without the plugin
        raise SystemExit(f"The specops plugin stops SGLang. {type(error).__name__}: {error}") from error


def _install(engine: str) -> None:
    if (value := os.environ.get(SWITCH, "")) not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 1 or 0, got {value!r}")
    if value == "1":
        from specops.adapters import plugins

        getattr(plugins, engine.upper()).install()
