"""A drafter with random weights, and what its training network makes of a text."""

import torch

import specops
from python_tests.decoding.models import prompts
from specops.training.dspark.answers import LIKELY, Answer, Spans
from specops.training.dspark.learner import DSparkLearner, DSparkSettings
from specops.training.dspark.network import Rows

BLOCK, REDUCED = 3, 40


def learner_and_answers(target, layers=1, tokens=REDUCED, lengths=(3, 50)):
    learner = DSparkLearner(target, DSparkSettings(1, 2, 0.01, tokens, 0, BLOCK, layers), target.name_or_path)
    recorder = learner.recorder()
    results = specops.Decoder(target, recorder, max_batch=1).generate(prompts(*lengths), 40, temperature=0.7, seed=0)
    return learner, recorder.answers(), [[*a, *b.tokens] for a, b in zip(prompts(*lengths), results, strict=True)]


def saved_at_random(folder, target, tokens=REDUCED):
    learner, answers, _ = learner_and_answers(target, 2, tokens)
    learner.start(answers)
    for parameter in learner.network.parameters():  # biases, norms and the table start at values that hide faults
        parameter.data += 0.1 * torch.randn_like(parameter)
    learner.save(folder)
    return learner


@torch.no_grad()
def block_logprobs(learner, text, drafted):
    """`[BLOCK, tokens]`, after the text and then after each drafted token but the last. Other blocks share the span."""
    tokens, own = torch.tensor([*text, *drafted]), len(drafted) + min(len(text) - 1, 3)
    states = learner.model(tokens[None], output_hidden_states=True).hidden_states
    states = torch.cat([states[layer][0] for layer in learner.target_layers], 1)
    answer, root = Answer(tokens, states, *torch.zeros(2, own, LIKELY)), own - len(drafted) - 1
    spans, rows = Spans(*(each[None] for each in answer.span(0, BLOCK))), Rows.thinned(BLOCK, -root, tokens.device)
    logits = learner.network(spans, rows, learner.mask_token, torch.ones(1, len(rows.roots), dtype=torch.bool))
    return logits[0, rows.roots == root].log_softmax(1)
