"""The `specops` command. Nothing slow is imported until a subcommand runs."""

import argparse
import io
import os
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specops._messages import note
from specops._version import VERSION
from specops.cli import arguments, bench_flags, flags


class Command(NamedTuple):
    summary: str
    description: str
    examples: list[str]  # their arguments
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: str  # "module:function" in `specops.cli`. It may return an exit status


COMMANDS = {
    "generate": Command(
        "decode prompts with token trees",
        "Decode prompts with token trees. The text goes to standard output or to --output, and the speed to "
        "standard error. If any prompt fails, the others are still answered, and the exit status is 1.",
        [
            '--model HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"',
            "--model ./model --prompts questions.jsonl --output answers.jsonl",
            "--model ./model --prompts - --temperature 0.7 --seed 1 -n 4 --output - < questions.csv",
            '--model ./model --json-schema person.json "Invent a person."',
        ],
        flags.add_generate_arguments,
        "generate:run",
    ),
    "bench": Command(
        "measure whether speculation pays",
        "Compare drafters with plain decoding on a random sample of your prompts, and check that the texts are equal.",
        [
            "--model HuggingFaceTB/SmolLM2-360M-Instruct --prompts questions.jsonl --show-answer",
            "--model ./large --prompts questions.csv --drafter auto --drafter ./small --plot speed.png",
            "--model ./model --prompts questions.csv --batch-size 8 --temperature 0.7 --json speed.json",
        ],
        bench_flags.add_bench_arguments,
        "bench:run",
    ),
    "pipeline": Command(
        "decode with several models",
        "Decode with models of rising size at once, a process each. The text is the last model's own.",
        [
            '--model ./small --model ./large "Why is the sky blue?"',
            "--model ./small --model ./large --device cpu --device cuda --prompts in.jsonl --output out.jsonl",
        ],
        flags.add_pipeline_arguments,
        "pipeline:run",
    ),
    "train": Command(
        "fit a drafter to a model",
        "Fit a DREAM or DSpark drafter to a model, on its own answers. If it is stopped, the same command resumes it.",
        [
            "--kind dspark --model ./model --prompts questions.jsonl --output drafter",
            "--model ./vision-model --prompts prompts.txt --images photos --no-split --output drafter",
        ],
        arguments.add_train_arguments,
        "train:run",
    ),
    "vocab": Command(
        "rank tokens by frequency",
        "Rank tokens by frequency, for a drafter's reduced head, and report how much of the text each size covers.",
        [
            "books/*.txt chats.jsonl.gz --model ./model --output vocab.json",
            "--prompts questions.jsonl --model ./model --output vocab.json",
        ],
        arguments.add_vocab_arguments,
        "vocab:rank_tokens",
    ),
    "corpus": Command(
        "store text to draft from",
        "Encode text, or a model's own answers, into a file for `specops generate --corpus` to draft from.",
        [
            "docs/*.md chats.jsonl.gz --model ./model --output text.corpus",
            "--prompts questions.jsonl --model ./model --output answers.corpus",
        ],
        arguments.add_corpus_arguments,
        "store:store_corpus",
    ),
    "info": Command(
        "print the back ends and versions",
        "Print the back ends that this installation has, the instruction set in use, and the versions.",
        ["> report.txt"],
        lambda command: None,
        "info:run",
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="specops",
        description="Fused, exact kernels for speculative decoding.",
        epilog=_examples([f"generate {COMMANDS['generate'].examples[0]}", "generate --help"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=textwrap.fill(command.description, 78),
            epilog=_examples([f"{name} {example}" for example in command.examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
    return parser


def _examples(lines: list[str]) -> str:
    return "\n  specops ".join(["examples:", *lines])


def report_errors(command: Callable[[], int | None]) -> int:
    """Runs a command, and gives its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command() or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        note(f"specops: {error}")
        return 1


def run(args: argparse.Namespace) -> int:
    return report_errors(lambda: pkgutil.resolve_name(f"specops.cli.{COMMANDS[args.command].run}")(args))


def main(argv: Sequence[str] | None = None) -> int:
    return run(make_parser().parse_args(argv))
