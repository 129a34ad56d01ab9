"""Runs a drafter's own network, which reads the target's hidden states, as a model is run: on the ops, and in graphs.

The network is a module with a `config` and a `device`. It is called with the `Pass`, whose plan has `features`, and
gives two tensors with a row for each token. It may attend through the plan, or hand the pass to transformers' layers
as their cache.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from specops.runtime.architecture import Architecture, AttentionLayer
from specops.runtime.graphs import Graphs
from specops.runtime.plan import Plan
from specops.runtime.runner import Pass, Runner


def network_runner(network: nn.Module, layers: Iterable[AttentionLayer], feature_size: int) -> Runner:
    """`layers` name the modules that call transformers' attention interface."""
    return Runner(network, Architecture(tuple(layers), is_proven=True, feature_size=feature_size))


def run_network(runner: Runner, graphs: Graphs, plan: Plan, replay: bool = True) -> tuple[Tensor, Tensor]:
    scored = graphs.replay(runner, plan, None, [], False) if replay and graphs.are_used else None
    outputs, features, _ = scored or Pass(runner, plan).run()
    assert features is not None
    return outputs, features
