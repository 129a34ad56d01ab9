"""`python -m bench.methods.loops QUESTIONS.jsonl`: the systems in `examples` that have loops of their own.

Times are of whole calls, with the prefill. The methods take turns at each prompt.
"""

import functools
import re
import time
from collections import defaultdict

import torch

import specops
from bench import results, tables
from bench.methods import comparing
from bench.methods.setups import short
from examples import respec, speculative_moe
from examples.drafting import write
from examples.dsp import Stride, dsp
from examples.pipeinfer import pipeinfer
from examples.ralmspec import ralmspec
from examples.seed import seed
from examples.specreason import specreason
from examples.speculative_rag import speculative_rag
from examples.speculative_thinking import speculative_thinking
from examples.speculative_verdict import Expert, speculative_verdict
from specops import Decoder, Request, SamplingParams, Session
from specops.runtime.loading import encode, load_model, load_tokenizer


def in_turns(methods, cases):
    """Each method's outputs, and its seconds in all."""
    outputs, seconds = defaultdict(list), defaultdict(float)
    for case in cases:
        for name, method in methods.items():
            began = time.perf_counter()
            outputs[name].append(method(case))
            seconds[name] += time.perf_counter() - began
    return outputs, seconds


def table(args, columns, rows):
    rows = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return tables.table(results.hardware(torch.device(args.device)), ["Method", *columns], rows)


def records(args, category):
    return [record for record in comparing.records(args.questions) if record["category"] == category]


def load(args):
    return load_model(args.model, args.device), load_model(args.assistant, args.device), load_tokenizer(args.model)


def schedules(args):
    """Each gives its texts and the target's passes for one of them."""
    (model, small, _), count, rows = load(args), args.new_tokens, []
    endless, sampled = dict(stop_tokens=[]), dict(stop_tokens=[], temperature=0.8, seed=1)
    plain, stride = Decoder(model, None), Stride(small.config.hidden_size)

    def counted(found):
        return [each.tokens for each in found], sum(each.steps for each in found) / len(found)

    def planned(prompt):
        tokens, rounds = dsp(model, small, Request(0, prompt, len(prompt), count), stride)
        return [tokens], 2 * rounds

    alone = {
        "plain decoding": lambda prompt: counted(plain.generate([prompt], count, **endless)),
        "PipeInfer": lambda prompt: counted([pipeinfer(model, small, prompt, count, **endless)]),
        "DSP": planned,
    }
    branching = {
        "3 samples in a batch": lambda prompt: counted(plain.generate([prompt], count, n=3, **sampled)),
        "SEED": lambda prompt: counted(seed(model, small, prompt, count, **sampled)),
    }
    for methods in (alone, branching):
        (outputs, seconds), base = in_turns(methods, short(comparing.prompts_of(args))), next(iter(methods))
        for name, own in outputs.items():
            if [texts for texts, _ in own] != [texts for texts, _ in outputs[base]]:
                raise ValueError(f"the text is not that of plain decoding with {name}")
            rows.append([name, count * len(own) / sum(steps for _, steps in own), seconds[base] / seconds[name]])
    return table(args, ["Tokens a step", "Speed over the plain row above it"], rows)


def reasoning(args):
    """GSM8K's questions, with 8-bit weights in both models."""
    large, small = (specops.quantize_model(load_model(name, "cpu"), "int8") for name in (args.large, args.model))
    tokenizer, questions = load_tokenizer(args.model), records(args, "math_reasoning")[:8]
    sampling = SamplingParams(stop_tokens=[tokenizer.eos_token_id])

    def alone(model, prompt):
        tokens = Decoder(model, None).generate([prompt], 192)[0].tokens
        return tokens, len(tokens) * (model is large)

    methods = {"large model": functools.partial(alone, large), "small model": functools.partial(alone, small)}
    for each in (specreason, speculative_thinking):
        methods[each.__name__] = functools.partial(each, large, small, tokenizer, max_new_tokens=192, sampling=sampling)
    outputs, seconds = in_turns(methods, [encode(tokenizer, each["turns"][0]) for each in questions])
    rates, rows = {name: sum(len(tokens) for tokens, _ in outputs[name]) / seconds[name] for name in methods}, []
    for name, own in outputs.items():
        numbers = [re.findall(r"\d+", tokenizer.decode(tokens).replace(",", ""))[-1:] for tokens, _ in own]
        right = sum(last == each["reference"][0].split()[-1:] for last, each in zip(numbers, questions, strict=True))
        share = sum(count for _, count in own) / sum(len(tokens) for tokens, _ in own)
        rows.append([name, f"{right} of {len(own)}", share, rates[name] / rates["large model"]])
    return table(args, ["Right", "Share written by the large model", "Tokens a second over its"], rows)


def answering(args):
    """Spec-Bench's RAG questions, each with five passages. An answer is right if it holds a reference."""
    (model, small, tokenizer), questions = load(args), records(args, "rag")[:16]

    def prompt(question, passages):
        return encode(tokenizer, "\n".join([*passages, question]))

    def rag(passages, question):
        clusters = passages[::2], passages[1::2]
        return speculative_rag(model, small, tokenizer, functools.partial(prompt, question), clusters, 24)

    def verdict(passages, question):
        def judge_of(answers):
            return Expert(model, prompt(question, tokenizer.batch_decode(answers, skip_special_tokens=True)))

        return speculative_verdict([Expert(small, prompt(question, [each])) for each in passages], judge_of, 24)

    def alone(model, passages, question):
        return Decoder(model).generate([prompt(question, passages)], 24)[0].tokens

    methods = {"large model": functools.partial(alone, model), "small model": functools.partial(alone, small)}
    methods |= {"Speculative RAG": rag, "Speculative Verdict": verdict}
    by_line = {name: lambda lines, own=own: own(lines[:-1], lines[-1]) for name, own in methods.items()}
    outputs, seconds = in_turns(by_line, [each["turns"][0].split("\n") for each in questions])
    rows = []
    for name, own in outputs.items():
        pairs = zip(tokenizer.batch_decode(own), questions, strict=True)
        right = sum(any(part.lower() in text.lower() for part in each["reference"][0]) for text, each in pairs)
        rows.append([name, f"{right} of {len(own)}", seconds["large model"] / seconds[name]])
    return table(args, ["Right", "Speed over the large model"], rows)


def retrieving(args):
    """The documents are the first 64 tokens of all the RAG passages, ranked by the tokens shared with the query."""
    (model, _, tokenizer), lines = load(args), [each["turns"][0].split("\n") for each in records(args, "rag")]
    documents, calls = [tuple(tokenizer.encode(line)[:64]) for each in lines for line in each[:-1]], defaultdict(int)

    def similarity(query, document):
        return len({*query} & {*document}) + (hash(document) % 997) / 997  # no ties

    def retrieve(name, queries):
        calls[name] += 1
        return [max(documents, key=functools.partial(similarity, query)) for query in queries]

    def each_time(request):
        session, text = Session(model), [*request.tokens]
        for _ in range(0, request.room, 4):
            text += write(session, request.fork([*retrieve("each time", [text[-32:]])[0], *text], 4))
        return text[len(request.tokens) :]

    methods = {"each time": each_time}
    methods["RaLMSpec"] = lambda own: ralmspec(Session(model), own, functools.partial(retrieve, "RaLMSpec"), similarity)
    prompts = [encode(tokenizer, each[-1]) for each in lines[:4]]
    outputs, seconds = in_turns(methods, [Request(0, prompt, len(prompt), 48) for prompt in prompts])
    if outputs["RaLMSpec"] != outputs["each time"]:
        raise ValueError("RaLMSpec's text is not that of retrieving each time")
    rows = [[name, calls[name], seconds["each time"] / seconds[name]] for name in methods]
    return table(args, ["Calls to the retriever", "Speed, with a retriever that costs next to nothing"], rows)


def rollouts(args):
    """Eight rollouts of 12 to 96 tokens. A reward is the share of an answer's tokens that differ from each other."""
    (model, small, tokenizer), rows = load(args), []
    prompts = [encode(tokenizer, each["turns"][0]) for each in records(args, "math_reasoning")[:32]]
    drafter, options = specops.ModelDrafter(small.float(), tree=range(-1, 3)), dict(temperature=1, seed=1)
    depths = respec.profile(model, drafter, prompts[8:], [1, 2, 4, 8], [0, 1, 3], **options)
    lengths = [SamplingParams(max_tokens=12 * count, stop_tokens=[]) for count in range(1, 9)]
    decoders = {"plain decoding": Decoder(model, None), "a chain of 3": Decoder(model, drafter)}
    decoders[f"by batch size, {depths}"] = Decoder(model, drafter, controller=respec.by_batch_size(depths))
    methods = {
        name: lambda batch, own=own: own.generate(batch, None, lengths, **options) for name, own in decoders.items()
    }
    outputs, seconds = in_turns(methods, [prompts[:8]])
    for name, (own,) in outputs.items():
        rows.append([name, sum(each.stats for each in own).tokens_per_step, seconds["plain decoding"] / seconds[name]])
    answers = [each.tokens for each in decoders["plain decoding"].generate(prompts[8:], 64, **options)]
    triples = [(prompt, own, len({*own}) / len(own)) for prompt, own in zip(prompts[8:], answers, strict=True)]
    optimizer = torch.optim.AdamW(small.parameters(), 3e-5)
    for first in range(0, len(triples), 2):
        respec.distill(model, small, optimizer, triples[first : first + 2])
    after = sum(each.stats for each in methods["a chain of 3"](prompts[:8])).tokens_per_step
    return table(
        args, ["Tokens a step", "Over plain"], [*rows, ["that chain, after distilling on 24 others", after, ""]]
    )


def experts(args):
    """The places are fitted on the starts of 6 prompts of each task, and tested on 6 more."""
    model, tokenizer, rows = load_model(args.experts, args.device), load_tokenizer(args.experts), []
    texts = [tokenizer.encode(text)[:256] for _, text in comparing.first_prompts(args.questions, 12)]
    (tokens, fitted), (unseen, tested) = (speculative_moe.routes(model, texts[half::2]) for half in range(2))
    for devices in (2, 4):
        sizes = model.config.vocab_size, model.config.num_local_experts, devices
        placed = [speculative_moe.place(tokens, chosen, *sizes) for chosen in fitted]
        shares = [speculative_moe.local_share(unseen, chosen, *own) for chosen, own in zip(tested, placed, strict=True)]
        rows.append([f"{devices} devices", sum(shares) / len(shares), 1 / devices])
    return table(args, ["Local calls to experts", "By chance"], rows)


if __name__ == "__main__":
    flags = comparing.parser(__doc__, new_tokens=48)
    flags.add_argument("--large", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target for reasoning")
    flags.add_argument("--experts", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    raise SystemExit(comparing.run_parts(flags, schedules, reasoning, answering, retrieving, rollouts, experts))
