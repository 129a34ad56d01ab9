"""What users stored with a release opens, whole, in every later one.

Commit 61c73b9 wrote the files in `stored`, and they must never be regenerated: if a test here fails, the code is wrong.
A new format, such as that of `answers.jsonl`, or a new version of one, adds files of its own beside them.
"""

import shutil
from pathlib import Path

import pytest
import torch

import specops
from bench import report, results
from python_tests.decoding.models import paths_of, transformers
from specops import drafters
from specops.cli.main import main
from specops.dream import DreamDrafter

load_file = pytest.importorskip("safetensors.torch").load_file

TRAIN = "train --model model --prompts prompts.txt --max-new-tokens 6 --epochs 4 --batch 8 --learning-rate 0.01"
TRAIN += " --vocab-size 20"
TUNED = {
    "attend": dict(BLOCK_M=128, BLOCK_N=128, num_warps=8, num_stages=7, programs_per_sm=4),
    "weigh": dict(BLOCK_M=64, BLOCK_N=128, num_warps=8, num_stages=7, programs_per_sm=4),
    "attend_planes": dict(BLOCK_M=64, BLOCK_N=128, num_warps=8, num_stages=7, programs_per_sm=4),
    "summarise": dict(BLOCK_N=128, BLOCK_K=256, num_warps=8, num_stages=6, warps_per_sm=24),
    "multiply": dict(block_rows=128, num_warps=8, programs_per_sm=27),
    "walk": dict(block_rows=64, num_warps=4),
    "convolve": dict(NODES=8, BLOCK=512, num_warps=8, programs_per_sm=128),
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("model")


@pytest.fixture
def command(capsys):
    def run(line):
        status = main(line.split())
        out, err = capsys.readouterr()
        assert status == 0, err
        return out, err

    return run


def texts_of(draft, tokenizer):
    return [tokenizer.decode(path) for path in paths_of(draft)]


def test_the_ranking_gives_its_tokens(tokenizer):
    best = [0, 1, 2, 3, 5, 8, 11, 14]
    assert specops.load_vocab("vocab.json", tokenizer).tolist() == best
    assert specops.load_vocab("vocab.json", tokenizer, 24).tolist() == [*best, 4, 6, 7, 9, 10, 12, 13, *range(15, 24)]


def test_the_corpus_gives_its_candidates(tokenizer):
    corpus = drafters.load_corpus("text.corpus", tokenizer)
    scores, tokens, parents = corpus.candidates([tokenizer.encode("the cat")], nodes=6)
    (draft,) = specops.Draft.unpack(tokens[0], parents[0], torch.tensor([0, 6]))
    found = dict(zip(texts_of(draft, tokenizer), scores[0, 1:].tolist(), strict=True))
    expected = {"sat": -1.520, "sat on": -1.972, "sat on the": -2.192, "ran": -2.213, "</s>": -2.213}
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ("the cat sat", "on the mat and then slept"),
        ("the cat ran", "home"),
        ("the dog", "sat under the tree"),
        ("a", "bird sang to the cat </s>"),
    ],
)
def test_the_corpus_holds_each_document_to_its_end(tokenizer, start, rest):
    corpus, text = drafters.load_corpus("text.corpus", tokenizer), tokenizer.encode(start)
    for _ in range(8):
        _, tokens, parents = corpus.candidates([text], nodes=2)
        if parents[0, 1] == 0:
            text.append(int(tokens[0, 1]))
    assert tokenizer.decode(text) == f"{start} {rest}"


@pytest.mark.parametrize(
    ("prompt", "guesses"),
    [
        ("the cat sat", ["cat", "to", "cat home", "cat small", "cat home <s>"]),
        ("a big red bird", ["<s>", "old", "<s> <s>", "<s> old", "<s> <s> <s>"]),
        ("the old dog ran home and then", ["a", "old", "a a", "a old", "a a a"]),
    ],
)
def test_the_drafter_gives_its_first_drafts(tokenizer, prompt, guesses):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    drafter, drafts = DreamDrafter(model, "drafter", tree=[-1, 0, 0, 1, 1, 3]), []
    propose = drafter.propose

    def recording(requests):
        drafts.extend(propose(requests))
        return drafts[-1:]

    drafter.propose = recording
    specops.Decoder(model, drafter).generate([tokenizer.encode(prompt)], 8)
    assert texts_of(drafts[0], tokenizer) == guesses


@pytest.mark.parametrize("flags", ["--drafter drafter", "--drafter drafter --vocab vocab.json", "--corpus text.corpus"])
def test_generate_takes_them(command, flags):
    out, _ = command(f"generate --model model --max-new-tokens 12 --temperature 0 {flags} cat")
    assert out == "the and ran red on small small small small small cat small\n"


def test_a_stopped_run_resumes_without_answering_again(command):
    out, err = command(f"{TRAIN} --output stopped-run")
    assert "resuming after 12 of 20 steps" in err and "answering" not in err
    assert out == "20 steps on 34 answers of 170 tokens. Wrote stopped-run\n"
    # `drafter` is the same run, never stopped. Only the stored answers, weights and moments together lead there.
    resumed, whole = load_file("stopped-run/model.safetensors"), load_file("drafter/model.safetensors")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-3)


def test_a_run_stopped_among_its_answers_gives_only_the_rest(command):
    for name in ("checkpoint", "answers-000001"):
        Path(f"stopped-run/{name}.safetensors").unlink()
    out, err = command(f"{TRAIN} --output stopped-run")
    assert "resuming after 32 of 34 prompts" in err
    assert out == "20 steps on 34 answers of 170 tokens. Wrote stopped-run\n"


def test_answers_about_an_image_are_learnt_from(command):
    pytest.importorskip("PIL")
    flags = "--prompts question.txt --images image.png --no-split --max-new-tokens 6"
    out, err = command(f"train --model vision-model {flags} --learning-rate 0.03 --output vision-run")
    assert "answering" not in err and out == "4 steps on 1 answers of 5 tokens. Wrote vision-run\n"
    learnt = load_file("vision-run/model.safetensors")["first.out.bias"].tolist()
    assert learnt == pytest.approx([0.0681, 0.0662, -0.0620, -0.0162, 0.0603, -0.0614, -0.0583, 0.0512], abs=5e-4)


def test_the_planes_keep_their_layout():
    stored = load_file("planes.safetensors")["planes"]
    n = torch.arange(2 * 128 * 2 * 16).view(2, 128, 2, 16)
    keys, values = (n * n % 251 - 125) / 64, (n * n % 241 - 120) / 64  # exact in float32
    planes = specops.quantized.empty_planes(2, 2, 16)
    specops.kv_quantize(keys, values, planes, torch.tensor([[0], [1]]), torch.tensor([1, 0]))
    assert torch.equal(planes, stored)


@pytest.mark.parametrize(
    ("bits", "sums", "lses"),
    [
        (4, [10.4556, -6.7257, 15.2628, -6.4914], [5.5966, 5.5530, 6.1683, 6.2876]),
        (8, [10.5477, -7.2567, 14.1978, -6.1870], [5.5632, 5.5135, 6.1281, 6.2561]),
    ],
)
def test_attention_reads_the_planes(bits, sums, lses):
    planes, q = load_file("planes.safetensors")["planes"], (torch.arange(64).view(2, 2, 16) % 7 - 3) / 2
    table, counts = torch.tensor([[1, 0]]), torch.tensor([1, 2])
    out, lse = specops.quantized_attention(q, planes, table, counts, torch.tensor([0, 2]), bits=bits)
    assert (out @ torch.arange(1.0, 17)).flatten().tolist() == pytest.approx(sums, abs=1e-3)  # a weight a channel
    assert lse.flatten().tolist() == pytest.approx(lses, abs=1e-3)


def test_the_planners_obey_the_tuning_table(monkeypatch):
    pytest.importorskip("triton")
    from python_tests.test_gpu_tuning import CALLS, key_for
    from specops._triton import launching, tuning

    monkeypatch.setattr(tuning, "PATH", Path("tuning.json"))
    table = tuning.read(80)
    # A key that the planners no longer ask for would be lost without a word.
    assert {kernel: table[key_for(CALLS[kernel]())] for kernel in TUNED} == TUNED
    for arch, warps in (80, 4), (90, 2):
        _, launches = CALLS["walk"]().plan(launching.Chip(arch, 8, table=tuning.read(arch)))
        assert launches[0].options["num_warps"] == warps


def test_results_are_drawn_and_outlast_another_run(monkeypatch):
    monkeypatch.setattr(results, "hardware", lambda device: "Some CPU")
    before = report.page(Path("results/some-cpu.json"))
    added = {"options": {"grammar": {"options": "grammar", "seconds": {"specops": 2.0, "plain": 1.0}}}}
    after = report.page(results.save(torch.device("cpu"), Path("results"), added))
    for row in [
        "# Some CPU\n",
        "| specops, trees | 35.6 | 36.1 | 37.7 | 29.4 | 53.3 | 36.8 | 38.9 | 1.48 |",
        "| 28 | 11.8 | 21.8 | 203 | 0.959 |",
        "| 1 x 8 | 3.08 | 0.00541 | 0.0 | pointer jumping: 7.83x, 0.0 |",
        "| `tree_mask` | 3.08 | **3.2** |",
        "| filters | 0.274 |",
    ]:
        assert row in before and row in after


def test_a_killed_batch_job_resumes(command):
    *whole, torn = Path("answers.jsonl").read_text().split("\n")
    line = "generate --model model --prompts prompts.txt --output answers.jsonl --max-new-tokens 6 --system the"
    command(line + " --temperature 0.5 --top-k 4 --seed 1 --stop sang --logit-bias 2=1 --logprobs 0")
    lines = Path("answers.jsonl").read_text().splitlines()
    assert len(whole) == 2 and lines[:2] == whole and lines[2].startswith(torn)
    assert len(lines) == len(Path("prompts.txt").read_text().splitlines())
