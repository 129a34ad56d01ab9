"""What the plugins share: the checks at start-up, and the count of calls that go back to the engine."""

import importlib.metadata
import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from specops import _library
from specops._messages import HOW_TO_REBUILD

OURS = "specops"
REFUSED = "arguments that specops refuses"


class LacksOptionError(Exception):
    """Raised by a replacement before it changes anything. Its message is the option's name."""


class Plugin:
    """For one engine, at one release such as "0.36".

    Attributes:
        calls: by the name of each replaced function, how many calls "specops" took, and how many went to the engine's
            own code for each reason.
    """

    def __init__(self, engine: str, release: str) -> None:
        self.engine, self.release = engine, release
        self.calls: dict[str, Counter[str]] = {}
        # Its lines are warnings, as SGLang loads plugins before it sets up its logs.
        self.log = logging.getLogger(f"{engine.lower()}.specops")

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(f"specops cannot plug into {self.engine}: {reason}. Unset SPECOPS_PLUGIN to run without it")

    def install(self) -> None:
        """The version comes first, as another release may lack the modules that a plugin imports."""
        self.version = importlib.metadata.version(self.engine)
        if self.version.split(".")[:2] != self.release.split("."):
            self.refuse(f"it is written for {self.release}, and this is {self.version}")
        importlib.import_module(f"specops.adapters.plugins.{self.engine.lower()}").install()

    def check_platform(self, platform: Any) -> None:
        """Takes either engine's `current_platform`."""
        if platform.is_cpu():
            return
        if not platform.is_cuda():
            self.refuse(f"it runs on CUDA or a CPU, and this platform is {type(platform).__name__}")
        if not _library.has_cuda():
            self.refuse(f"it was built without CUDA. To build that, {HOW_TO_REBUILD}")
        major, minor = platform.get_device_capability()
        if not _runs_on(_library.cuda_archs(), 10 * major + minor):
            self.refuse(f"it was built for {_library.cuda_archs()}, and this GPU is sm_{major}{minor}")

    def in_place_of(self, owner: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
        """A function that takes the engine's and then its arguments. `ours` must have the same ones."""
        if (theirs := getattr(owner, name, None)) is None:
            self.refuse(f"{owner.__name__} has no {name}")
        if (found := _arguments(theirs)) != (expected := _arguments(ours)):
            self.refuse(f"its {name} takes ({found}), where we expect ({expected})")
        calls = self.calls[name] = Counter()

        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                results = ours(*args, **kwargs)
            except (LacksOptionError, ValueError) as error:  # the ops check their arguments before they write
                reason = str(error) if isinstance(error, LacksOptionError) else REFUSED
                calls[reason] += 1
                if str(count := calls[reason]).rstrip("0") == "1":  # at 1, 10, 100 and so on
                    message = "specops: %d of %d calls of %s have gone to %s's own code, for %s"
                    self.log.warning(message, count, calls.total(), name, self.engine, str(error))
            else:
                calls[OURS] += 1
                return results
            return original(*args, **kwargs)

        return call

    def announce(self, replaced: str) -> None:
        self.log.warning("specops replaces %s in %s %s", replaced, self.engine, self.version)


def decline_if(**options: Any) -> None:
    """Hands the call back to the engine if one of these is in use."""
    for name, is_used in options.items():
        if is_used:
            raise LacksOptionError(name.replace("_", " "))


def _runs_on(built: str, gpu: int) -> bool:
    archs = [*map(int, re.findall(r"sm_(\d+)", built))]
    return any(arch <= gpu and (arch // 10 == gpu // 10 or ("PTX" in built and arch == archs[-1])) for arch in archs)


def _arguments(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(f"{each.name}{'=' * (each.kind is each.KEYWORD_ONLY)}" for each in parameters)
