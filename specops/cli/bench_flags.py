"""The arguments of `specops bench`. It imports nothing slow."""

import argparse
from pathlib import Path

from specops.cli.arguments import FORMATS, add_encoder_arguments
from specops.cli.flags import add_drafter_arguments, add_request_arguments


def add_bench_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a transformers language or vision-language model")
    add("--prompts", required=True, type=Path, metavar="FILE", help=FORMATS)
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")
    add("--image", action="append", default=[], type=Path, metavar="FILE", help="for every prompt; may be repeated")
    add_encoder_arguments(command)

    add = command.add_argument_group("measuring").add_argument
    add("--batch-size", type=int, default=1, metavar="N", help="prompts in a round; default: 1")
    add("--seconds", type=float, default=90, metavar="S", help="no round starts later, once 3 are done; default: 90")
    add("--limit", type=int, default=2000, metavar="N", help="the most prompts to use; default: 2000")
    add("--show-answer", action="store_true", help="show which tokens of one answer were drafted and accepted")
    add("--json", type=Path, metavar="FILE", help="also write all figures to this .json file")
    add("--plot", type=Path, metavar="FILE", help="also draw them in this .png or .svg file; needs matplotlib")

    drafting = command.add_argument_group("drafting")
    about = (
        "auto (the default), self, recycle, mtp, a smaller model, or a published or trained drafter; may be repeated"
    )
    drafting.add_argument("--drafter", action="append", help=about)
    add_drafter_arguments(drafting)
    add_request_arguments(command, max_new_tokens=128)
