"""The arguments of `specops corpus`, `vocab` and `train`, and those of `Encoder`. It imports nothing slow."""

import argparse
from pathlib import Path

from specops.cli.corpus import FIELDS

FORMATS = "text, JSON Lines, a JSON list or CSV; it may be gzipped, and - is standard input"
RAW = "apply no chat template, and read control tokens in the text as such"
SKIP = "leave out the prompts that the model cannot take, such as those past its context"
LOSSES = ("forward_kl", "reverse_kl", "tv", "top_k")  # those of `specops.dream`, which loads torch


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
    add = command.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="the target: a language or vision-language model")
    add("--prompts", required=True, type=Path, metavar="FILE", help=FORMATS)
    add("--images", nargs="+", default=[], type=Path, metavar="FILE_OR_FOLDER", help="each is asked every prompt")
    add("--output", required=True, type=Path, metavar="FOLDER", help="for `specops generate --drafter`")
    add("--answers", type=Path, metavar="FOLDER", help="where the answers are kept, to share them; default: the output")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
    add_encoder_arguments(command)
    add("--skip-refused", action="store_true", help=SKIP)
    add("--max-new-tokens", type=int, default=128, metavar="N", help="of each answer; default: 128")
    add("--temperature", type=float, default=0.5, metavar="T", help="of the answers; default: 0.5")
    add("--epochs", type=int, default=4, metavar="N", help="passes over the answers; default: 4")
    add("--batch", type=int, default=4, metavar="N", help="answers in a step; default: 4")
    add("--learning-rate", type=float, default=1e-3, metavar="R", help="at its peak; default: 0.001")
    add("--loss", default="forward_kl", choices=LOSSES, help="default: forward_kl")
    add("--vocab-size", type=int, default=8192, metavar="N", help="the most tokens that it scores; default: 8192")
    add("--seed", type=int, default=0, help="of the first weights, the order and the noise; default: 0")
    add("--no-cross-attention", action="store_true", help="do not attend to the target's features")
    add("--inner-weight", type=float, default=0.2, metavar="W", help="of the loss on inner layers; default: 0.2")
    add("--image-fraction", type=float, default=0.5, metavar="F", help="of image tokens that it reads; default: 0.5")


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
