"""The arguments of `specops corpus`, `vocab` and `train`, and those of `Encoder`. It imports nothing slow."""

import argparse
from pathlib import Path
from typing import Any

from specops.cli.corpus import FIELDS

FORMATS = "text, JSON Lines, a JSON list or CSV; it may be gzipped, and - is standard input"
RAW = "apply no chat template, and read control tokens in the text as such"
SKIP = "leave out the prompts that the model cannot take, such as those past its context"
LOSSES = ("forward_kl", "reverse_kl", "tv", "top_k")  # those of `specops.dream`, which loads torch
# The flags of `specops train` that a kind of drafter takes, with its defaults.
TRAIN_DEFAULTS: dict[str, dict[str, Any]] = {
    "dream": {"max_new_tokens": 128, "temperature": 0.5, "epochs": 4, "batch": 4, "learning_rate": 1e-3}
    | {"vocab_size": 8192, "images": (), "no_split": False, "loss": "forward_kl", "no_cross_attention": False}
    | {"inner_weight": 0.2, "image_fraction": 0.5},
    "dspark": {"max_new_tokens": 192, "temperature": 0.7, "epochs": 3, "batch": 32, "learning_rate": 4e-3}
    | {"vocab_size": 8192, "block_size": 4, "layers": 1, "weights": None},
}


def add_encoder_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--raw", action="store_true", help=RAW)
    add("--no-split", action="store_true", help="read each image whole, not also in tiles: faster, and less detailed")


def add_corpus_arguments(command: argparse.ArgumentParser) -> None:
    _add_source_arguments(command, "store", "the corpus, as token ids")


def add_vocab_arguments(command: argparse.ArgumentParser) -> None:
    _add_source_arguments(command, "count", "the ranking, as JSON")
    add = command.add_argument
    add("--size", type=int, metavar="N", help="the subset to use unless another is asked for; default: a quarter")


def add_train_arguments(command: argparse.ArgumentParser) -> None:
    def add_setting(group: Any, flag: str, meaning: str, **options: Any) -> None:
        name = flag.removeprefix("--").replace("-", "_")
        defaults = {own[name]: kind for kind, own in TRAIN_DEFAULTS.items() if name in own}
        said = ", ".join(f"{value} for {kind}" if len(defaults) > 1 else str(value) for value, kind in defaults.items())
        group.add_argument(flag, help=f"{meaning}; default: {said}", **options)

    add = command.add_argument
    add("--kind", default="dream", choices=[*TRAIN_DEFAULTS], help="dspark is for text-only models; default: dream")
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="the target: a language or vision-language model")
    add("--prompts", required=True, type=Path, metavar="FILE", help=FORMATS)
    add("--output", required=True, type=Path, metavar="FOLDER", help="for `specops generate --drafter`")
    add("--answers", type=Path, metavar="FOLDER", help="where the answers are kept, to share them; default: the output")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
    add_encoder_arguments(command)
    command.set_defaults(no_split=None)
    add("--skip-refused", action="store_true", help=SKIP)
    add_setting(command, "--max-new-tokens", "of each answer", type=int, metavar="N")
    add_setting(command, "--temperature", "of the answers", type=float, metavar="T")
    add_setting(command, "--epochs", "passes over the answers", type=int, metavar="N")
    add_setting(command, "--batch", "answers in a step, or for dspark, spans of 32 tokens", type=int, metavar="N")
    add_setting(command, "--learning-rate", "at its peak", type=float, metavar="R")
    add_setting(command, "--vocab-size", "the most tokens that it scores", type=int, metavar="N")
    add("--seed", type=int, default=0, help="of the first weights, the order and the noise; default: 0")

    dream = command.add_argument_group("for --kind dream")
    add = dream.add_argument
    add("--images", nargs="+", type=Path, metavar="FILE_OR_FOLDER", help="each is asked every prompt")
    add_setting(dream, "--loss", "against the target's distribution", choices=LOSSES)
    add("--no-cross-attention", action="store_true", default=None, help="do not attend to the target's features")
    add_setting(dream, "--inner-weight", "of the loss on inner layers", type=float, metavar="W")
    add_setting(dream, "--image-fraction", "of image tokens that it reads", type=float, metavar="F")

    dspark = command.add_argument_group("for --kind dspark")
    add_setting(dspark, "--block-size", "tokens that one pass drafts", type=int, metavar="N")
    add_setting(dspark, "--layers", "of the drafter", type=int, metavar="N")
    dspark.add_argument("--weights", choices=["int8", "int4"], help="answer with a quantised copy: faster on a CPU")


def _add_source_arguments(command: argparse.ArgumentParser, verb: str, output: str) -> None:
    add = command.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help=FORMATS)
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="whose tokenizer to use; --prompts also runs it")
    add("--output", required=True, type=Path, metavar="FILE", help=output)
    add("--field", action="append", metavar="NAME", help=f"a field or column to {verb}; default: {', '.join(FIELDS)}")
    add("--prompts", type=Path, metavar="FILE", help=f"also {verb} the model's own answers to these")
    add("--raw", action="store_true", help=RAW)
    add("--skip-refused", action="store_true", help=SKIP)
    add("--max-new-tokens", type=int, default=256, metavar="N", help="of each answer; default: 256")
    add("--temperature", type=float, default=0.8, metavar="T", help="of the answers; default: 0.8")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
