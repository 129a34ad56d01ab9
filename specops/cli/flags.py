"""The arguments of `specops generate` and `pipeline`, in groups that other commands share. It imports nothing slow."""

import argparse
from pathlib import Path

from specops.cli.arguments import FORMATS, add_encoder_arguments

BATCH_SIZES = {"cpu": 16, "cuda": 64}
WINDOW = 4  # that of `specops.pipeline`, which loads torch


def add_generate_arguments(command: argparse.ArgumentParser) -> None:
    _add_job_arguments(command)
    add = command.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a transformers language or vision-language model")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
    sizes = f"{BATCH_SIZES['cpu']} on a CPU and {BATCH_SIZES['cuda']} on a GPU"
    add("--batch-size", type=int, metavar="N", help=f"samples decoded at once; default with --output: {sizes}")
    add("--image", action="append", default=[], type=Path, metavar="FILE", help="for every prompt; may be repeated")
    add_encoder_arguments(command)
    add_request_arguments(command)
    drafting = command.add_argument_group("drafting")
    about = "auto (the default), self, recycle, mtp, none, a smaller model, or a published or trained drafter"
    drafting.add_argument("--drafter", default="auto", help=about)
    add_drafter_arguments(drafting)


def add_drafter_arguments(group: argparse._ActionsContainer) -> None:
    """What `make_drafter` reads, beside `--device`."""
    add = group.add_argument
    add("--weights", choices=["int8", "int4"], help="round the model and a draft model, on a CPU; changes the text")
    add("--vocab", type=Path, metavar="FILE", help="the tokens that a draft model scores: see `specops vocab`")
    add("--vocab-size", type=int, metavar="N", help="default: the file's")
    add("--match", choices=["tokens", "text"], help="for a draft model with another tokenizer; default: tokens")
    add("--corpus", type=Path, metavar="FILE", help="also draft from this text: see `specops corpus`")


def add_pipeline_arguments(command: argparse.ArgumentParser) -> None:
    _add_job_arguments(command)
    add, each = command.add_argument, "once for all stages, or once for each"
    add("--model", action="append", required=True, metavar="NAME_OR_FOLDER", help="once a stage, the smallest first")
    add("--device", action="append", help=f"cpu (the default), cuda or cuda:N; {each}")
    add("--threads", action="append", type=int, metavar="N", help=f"{each}; default: they share torch's")
    add("--window", type=int, metavar="N", help=f"the most drafts that a pass verifies; default: {WINDOW}")
    add("--branches", type=int, metavar="N", help="corrections that a waiting stage drafts for; default: 0")
    add("--pick", action="store_true", help="measure the models first, and choose the stages, window and branches")
    add("--backend", default="gloo", choices=["gloo", "nccl"], help="default: gloo, which serves any devices")
    add("--patience", type=float, default=10.0, metavar="S", help="before a silent stage is reported; default: 10")
    add("--raw", action="store_true", help="do not apply the last model's chat template")
    add_request_arguments(command)


def add_request_arguments(command: argparse.ArgumentParser, max_new_tokens: int = 256) -> None:
    """What `Options.of` reads, and `--system`, which is for the `Encoder`."""
    about = "A record's own options override these. Filters and penalties default to the model's generation config."
    add = command.add_argument_group("each request", about).add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="default: %(default)s")
    add("--min-new-tokens", type=int, metavar="N", help="before the text may stop")
    add("--stop", action="append", metavar="TEXT", help="end the text before this; may be repeated")
    add("--stop-token", action="append", type=int, metavar="ID", help="also end at this token; may be repeated")
    add("--ignore-eos", action="store_true", help="do not end at the model's own stop tokens")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="0 is off")
    add("--top-p", type=float, metavar="P", help="1 is off")
    add("--min-p", type=float, metavar="P", help="0 is off")
    add("--repetition-penalty", type=float, metavar="R", help="1 is off")
    add("--presence-penalty", type=float, metavar="P", help="0 is off")
    add("--frequency-penalty", type=float, metavar="P", help="0 is off")
    add("--logit-bias", action="append", type=_bias, metavar="ID=BIAS", help="-inf bans the token; may be repeated")
    add("--json-schema", metavar="FILE_OR_JSON", help="the text is JSON that fits it; {} allows any JSON")
    add("--logprobs", type=int, metavar="K", help="record each token's log-probability, and the K likeliest tokens'")
    add("-n", "--n", type=int, metavar="N", help="samples of each prompt; default: 1")
    add("--seed", type=int, help="repeats the samples; default: fresh ones")


def _add_job_arguments(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="one prompt")
    source.add_argument("--prompts", type=Path, metavar="FILE", help=FORMATS)
    about = "write a line of JSON for each prompt; the same command resumes it, and - is standard output"
    command.add_argument("--output", type=Path, metavar="FILE", help=about)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a token's id and a number, such as 42=-5, got {text!r}") from None
