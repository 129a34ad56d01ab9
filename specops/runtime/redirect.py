"""Points a few names in transformers at our code: only while a pass runs, and only for the thread that runs it.

So the user's own modules run, with all their hooks and wrappers, and the model is never copied or rewired.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

running: ContextVar[Any] = ContextVar("running", default=None)  # this thread's pass

_lock = threading.Lock()
_passes = 0  # in all threads. The last to end undoes everything
_undo = contextlib.ExitStack()
_installed: set[tuple[Any, str]] = set()


class Redirects:
    """Each replacement gets the running pass, and then the call's own arguments."""

    def __init__(self, inherited: "Redirects | None" = None) -> None:
        self.replacements: dict[tuple[int, str], Callable[..., Any]] = dict(inherited.replacements if inherited else {})
        self.places: set[tuple[Any, str]] = set(inherited.places if inherited else ())

    def add(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        """For a Python module's function, or for one object's method, property or attribute."""
        self.replacements[id(target), name] = replacement
        self.places.add((target if isinstance(target, ModuleType) else type(target), name))


@contextlib.contextmanager
def redirected(active: Any) -> Iterator[None]:
    """Applies `active.redirects`. A compiled graph would not see them, so while one may be met, none is used."""
    global _passes
    token = running.set(active)
    try:
        with _lock:
            _passes += 1
            if _passes == 1:
                _undo.callback(_installed.clear)
            if active.runner.may_be_compiled and (torch.compiler, "set_stance") not in _installed:
                _installed.add((torch.compiler, "set_stance"))
                _undo.enter_context(torch.compiler.set_stance("force_eager"))
            for place in active.redirects.places - _installed:
                _install(*place)
        yield
    finally:
        running.reset(token)
        with _lock:
            _passes -= 1
            if not _passes:
                _undo.close()


def original(function: Any) -> Any:
    """What stands in a function's place when no thread is running a pass."""
    return getattr(function, "specops_original", function)


def _install(owner: Any, name: str) -> None:
    attribute = property(lambda each: vars(each)[name], lambda each, value: vars(each).update({name: value}))
    own: Any = inspect.getattr_static(owner, name, attribute)
    theirs: Any = own.fget if isinstance(own, property) else own
    is_method = isinstance(owner, type)

    def either(*args: Any, **kwargs: Any) -> Any:
        active = running.get()
        if active is not None and (
            ours := active.redirects.replacements.get((id(args[0] if is_method else owner), name))
        ):
            return ours(active, *args, **kwargs)
        return theirs(*args, **kwargs)

    vars(either).update(specops_original=theirs, __wrapped__=theirs)
    undo = functools.partial(setattr, owner, name, own) if name in vars(owner) else lambda: delattr(owner, name)
    setattr(owner, name, own.getter(either) if isinstance(own, property) else either)
    _undo.callback(undo)
    _installed.add((owner, name))
