import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence

import specops
from specops._messages import note
from specops.cli import arguments, generate, pipeline, train, vocab
from specops.cli.info import print_info
from specops.cli.store import store_corpus


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="specops", description="Fused, exact kernels for speculative decoding.")
    parser.add_argument("--version", action="version", version=specops.__version__)
    about = "Decode prompts with token trees. The text goes to standard output, and the speed to standard error."
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "generate", help="decode prompts with token trees", description=about, allow_abbrev=False
    )
    generate.add_arguments(command)
    command.set_defaults(run=generate.run)

    about = "Decode with models of rising size at once, a process each. The text is the last model's own."
    command = commands.add_parser("pipeline", help="decode with several models", description=about, allow_abbrev=False)
    pipeline.add_arguments(command)
    command.set_defaults(run=pipeline.run)

    about = "Fit a DREAM drafter to a model, on the model's own answers. If it is stopped, the same command resumes it."
    command = commands.add_parser("train", help="fit a drafter to a model", description=about, allow_abbrev=False)
    arguments.add_train_arguments(command)
    command.set_defaults(run=train.run)

    about = "Rank tokens by frequency, for a drafter's reduced head, and report how much of the text each size covers."
    command = commands.add_parser("vocab", help="rank tokens by frequency", description=about, allow_abbrev=False)
    arguments.add_vocab_arguments(command)
    command.set_defaults(run=vocab.rank_tokens)

    about = "Encode text, or a model's own answers, into a file for `specops generate --corpus` to draft from."
    command = commands.add_parser("corpus", help="store text to draft from", description=about, allow_abbrev=False)
    arguments.add_corpus_arguments(command)
    command.set_defaults(run=store_corpus)

    about = "Print the back ends that this installation has, the instruction set in use, and the versions."
    command = commands.add_parser("info", help="print the back ends and versions", description=about)
    command.set_defaults(run=lambda args: print_info())
    return parser


def report_errors(command: Callable[[], None]) -> int:
    """Runs a command, and gives its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        note(f"specops: {error}")
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return report_errors(lambda: args.run(args))
