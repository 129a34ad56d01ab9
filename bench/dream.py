"""DREAM on SmolVLM: trains the drafter and its ablations with `specops train`, then races them on held-out images."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import torch

import specops
from bench import dream_images, results
from bench.methods.race import PLAIN, take_turns
from bench.tables import table
from specops.cli.display import Speed
from specops.cli.main import main, report_errors
from specops.dream import DreamDrafter
from specops.runtime.loading import load_model, load_processor

TRAINING_IMAGES = 96
TRAINING_PROMPTS = """\
Describe this image.
Describe this image in detail.
What do you see in this picture? Explain step by step.
Can you describe the colors and the layout of this image?
Write a short story about this image.
What is this image about, and what could it be used for?
Give a detailed summary of everything shown here.
Please provide a thorough description of the main objects and the background.
"""
HELD_OUT_PROMPTS = ["Could you describe the picture for someone who cannot see it?", "Explain this image at length."]
TRAINED = "trained"
RUNS = {
    "untrained": ["--epochs", "0"],
    TRAINED: [],
    "without cross-attention": ["--no-cross-attention"],
    "without the inner layers' loss": ["--inner-weight", "0"],
    "with every image token": ["--image-fraction", "1"],
}


def folder_of(args, name):
    return args.folder / "-".join(name.replace("'", "").split())


def train(args):
    (images := args.folder / "images").mkdir(parents=True, exist_ok=True)
    (prompts := args.folder / "prompts.txt").write_text(TRAINING_PROMPTS)
    for number, image in enumerate(dream_images.for_training(TRAINING_IMAGES)):
        image.save(images / f"{number:03}.png")
    shared = ["--model", args.model, "--device", args.device, "--prompts", prompts, "--images", images, "--no-split"]
    shared += ["--answers", args.folder / "answers"]
    for name, flags in RUNS.items():
        if main(["train", *map(str, shared), "--output", str(folder_of(args, name)), *flags]):
            raise ValueError(f"training stopped at: {name}")


def held_out(processor, images):
    """Each image with one of the prompts."""
    for number, image in enumerate(images):
        parts = [{"type": "image"}, {"type": "text", "text": HELD_OUT_PROMPTS[number % len(HELD_OUT_PROMPTS)]}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        yield processor(text=[text], images=[[image]], do_image_splitting=False, return_tensors="pt")


def passes(stream, tokens):
    for _, run in stream:
        tokens += run
        yield run


def race(decoders, judge, inputs, count, speeds):
    """The names of the ways whose text is not transformers'."""
    features, texts = decoders[PLAIN].embed_images(inputs), defaultdict(list)
    streams = {name: each.stream(inputs["input_ids"], count, images=[features]) for name, each in decoders.items()}
    take_turns({name: passes(stream, texts[name]) for name, stream in streams.items()}, speeds)
    output = judge.generate(**inputs.to(judge.device), max_new_tokens=count, do_sample=False)
    return [name for name, tokens in texts.items() if tokens != output[0, inputs["input_ids"].shape[1] :].tolist()]


def measure(args):
    model, judge = load_model(args.model, args.device), load_model(args.model, args.device, torch.float32)
    sets = {"drawn": dream_images.drawn("held out", args.drawn), "photographs": dream_images.held_out_photos()}
    drafters = {PLAIN: None, '`"auto"`': "auto"} | {name: DreamDrafter(model, folder_of(args, name)) for name in RUNS}
    drafters["trained, and learning"] = DreamDrafter(model, folder_of(args, TRAINED), learning_rate=1e-4)
    drafters["trained, 8 nodes on 4 levels"] = DreamDrafter(model, folder_of(args, TRAINED), nodes=8, depth=4)
    decoders = {name: specops.Decoder(model, drafter, share=True) for name, drafter in drafters.items()}
    speeds, differing = {kind: dict.fromkeys(decoders, Speed()) for kind in sets}, []
    for kind, images in sets.items():
        for number, inputs in enumerate(held_out(load_processor(args.model), images), 1):
            print(f"{kind}: image {number} of {len(images)}", file=sys.stderr)
            wrong = race(decoders, judge, inputs, args.new_tokens, speeds[kind])
            differing += [f"{name} ({kind} {number})" for name in wrong]

    columns, rows = ["Drafter", "Tokens a step", *sets, "Tokens a second", "Over plain"], []
    totals = {name: sum((own[name] for own in speeds.values()), Speed()) for name in decoders}
    for name, total in totals.items():
        per_step = (f"{each.tokens / each.steps:.2f}" for each in (total, *(own[name] for own in speeds.values())))
        rows.append([name, *per_step, f"{total.rate:.1f}", f"{total.rate / totals[PLAIN].rate:.2f}x"])
    print(table(results.hardware(model.device), columns, rows), end="")
    print(f"{totals[PLAIN].tokens} tokens each. Not transformers' float32 text: {', '.join(differing) or 'none'}")
    if differing and args.device == "cpu":  # a GPU's 16 bits tip near-ties
        raise ValueError("a text differs")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, help="for the images, answers and drafters; a second run resumes")
    flags.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    flags.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    flags.add_argument("--drawn", type=int, default=8, help="held-out images of the kinds that it was trained on")
    flags.add_argument("--new-tokens", type=int, default=96)
    args = flags.parse_args()
    sys.exit(report_errors(lambda: (train(args), measure(args))))
