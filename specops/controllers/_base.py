"""What a controller is asked, and what it is told. `specops.controllers` has the published ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specops.controllers._limits import Limits
from specops.runtime.draft import Draft
from specops.runtime.request import Request


@dataclass(frozen=True)
class Step:
    """A step that is about to be drafted."""

    requests: Sequence[Request]  # the unfinished ones
    first: bool  # for some of them, so that a draft model has still to read their prompts
    hidden: Tensor | None = None  # [B, H], given `reads_target`: what the target's head read to give each last token


@dataclass(frozen=True)
class Level:
    """A draft model has read some nodes and scored their children. A value is the chance of a node's whole path."""

    depth: int  # levels so far, from 1
    nodes: int  # that each tree may keep, with its root
    # These three are of the most valuable node that was read for each request.
    hidden: Tensor  # [B, H]
    entropy: Tensor  # [B]: of the distribution after it, in nats
    probabilities: Tensor  # [B, 10]: its highest, falling; when sampling, among the best under the noise
    values: Tensor  # [B, M]: of all draft tokens so far, in the order scored; 0 for those dropped
    newest: int  # how many of them this level scored
    frontier: Tensor  # [B]: the highest value among the nodes that would be read next

    @property
    def top_probability(self) -> Tensor:
        return self.probabilities[:, 0]


@dataclass(frozen=True)
class Outcome:
    """A step that is over. Its requests have grown by what they emitted."""

    step: Step
    drafts: Sequence[Draft]
    emitted: Sequence[Sequence[int]]
    draft_seconds: float
    verify_seconds: float


@dataclass(frozen=True)
class Controller:
    """Decides how much is drafted, and so changes the speed but not the text's distribution. All parts are optional.

    Args:
        limits: before drafting, gives the step's `Limits`.
        weigh: from the `[nodes, k]` probabilities of some nodes' children, in the order proposed, gives factors of up
            to 1 for their values. 0 drops a child.
        go_on: after each level but the last, gives a bool `[B]`: whose trees grow further. The loop waits for it.
        observe: is told of each step's outcome.
        reads_target: whether `Step.hidden` is filled.
        name: for error messages.
    """

    limits: Callable[[Step], Limits] | None = None
    weigh: Callable[[Tensor], Tensor] | None = None
    go_on: Callable[[Level], Tensor] | None = None
    observe: Callable[[Outcome], None] | None = None
    reads_target: bool = False
    name: str = "the controller"

    def __post_init__(self) -> None:
        for name in ("limits", "weigh", "go_on", "observe"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"Controller.{name} must be a function, got {getattr(self, name)!r:.80}")
