"""`python -m bench.methods.retrieval QUESTIONS.jsonl`: drafts from a corpus, staged drafts, and BASS's lengths."""

import time
from pathlib import Path

import specops
from bench.methods import comparing
from bench.methods.setups import assisted, decoders, early, short
from examples.bass import bass
from specops import drafters
from specops.cli.corpus import _texts_in
from specops.runtime.loading import load_model, load_tokenizer

BATCH = 4


def other_questions(args, tokenizer):
    """The turns and reference answers of all the questions that are not asked."""
    asked = {text for _, text in comparing.first_prompts(args.questions, args.prompts_per_task)}
    others = [record for record in comparing.records(args.questions) if record["turns"][0] not in asked]
    texts = list(_texts_in(others, ("turns", "reference"), False))
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def corpus_of(args):
    tokenizer = load_tokenizer(args.model)
    if args.corpus:
        return drafters.load_corpus(args.corpus, tokenizer), args.corpus.name
    documents = other_questions(args, tokenizer)
    began, corpus = time.perf_counter(), drafters.Corpus(documents)
    return corpus, f"{sum(map(len, documents)):,} tokens, indexed in {time.perf_counter() - began:.2f} s"


def single(args):
    model, assistant = (load_model(name, args.device) for name in (args.model, args.assistant))
    prompts = short(comparing.prompts_of(args))
    corpus, about = corpus_of(args)
    fixed = {f"draft model, chain of {length}": assisted(assistant, length) for length in (1, 3)}
    others = {
        '"auto"': "auto",
        '"auto" with the corpus': drafters.retrieval(corpus),
        "REST, 2 nodes": drafters.retrieval(corpus, None, nodes=2),
        "REST, 4 nodes": drafters.retrieval(corpus, None),
        "RASD on the chain of 1": drafters.retrieval(corpus, assisted(assistant, 1)),
        'staged by "auto", chain of 3': early(drafters.staged(assistant, depth=3)),
        'staged by "auto", 1 pass': early(drafters.staged(assistant, depth=8, passes=1)),
    }
    table = comparing.table_of(model, decoders(model, fixed), decoders(model, others), prompts, args.new_tokens)
    return f"Batch 1. The corpus is {about}. {table}"


def batched(args):
    model, assistant = (load_model(name, args.device) for name in (args.model, args.assistant))
    prompts = short(comparing.prompts_of(args))
    fixed = {f"draft model, chain of {length}": assisted(assistant, length) for length in (1, 3)}
    others = {"BASS": specops.Decoder(model, assisted(assistant, 32), controller=bass())}
    return (
        f"Batch {BATCH}. {comparing.table_of(model, decoders(model, fixed), others, prompts, args.new_tokens, BATCH)}"
    )


if __name__ == "__main__":
    flags = comparing.parser(__doc__, new_tokens=48)
    flags.add_argument("--corpus", type=Path, help="from `specops corpus`; default: the questions that are not asked")
    raise SystemExit(comparing.run_parts(flags, single, batched))
