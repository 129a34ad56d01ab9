"""llama.cpp in a process without torch. It answers calls of `Engine`'s methods, a line of JSON each."""

import json
import sys
import time

import llama_cpp as llama
import numpy

BATCH = 512


def lookup(text, count):
    """What followed the last two tokens most recently: llama.cpp's "ngram-simple", which its C API lacks.

    The package's own lookup also drafts after a match of one token, which costs more than it gains on a CPU.
    """
    tokens = numpy.array(text)
    (found,) = ((tokens[:-2] == text[-2]) & (tokens[1:-1] == text[-1])).nonzero()
    return text[found[-1] + 2 :][:count] if len(found) else []


class Engine:
    """On the C API: the package's own class would copy every row's logits for a lookup, those of the prompt too."""

    def __init__(self, path, positions, threads, flash_attention):
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # mapped weights are slower
        if not (model := llama.llama_model_load_from_file(path.encode(), options)):
            raise ValueError(f"llama.cpp cannot load {path}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = positions, BATCH, BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self.context, self.batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(BATCH, 0, 1)
        self.vocabulary, self.cached = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)), []

    def _keep(self, length):
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), 0, length, -1)
        del self.cached[length:]

    def _read(self, tokens, all_logits=False):
        batch = self.batch
        for first in range(0, len(tokens), BATCH):
            piece = tokens[first : first + BATCH]
            batch.n_tokens = len(piece)
            for row, token in enumerate(piece):
                batch.token[row], batch.pos[row] = token, len(self.cached) + row
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
                batch.logits[row] = all_logits or row == len(piece) - 1
            if status := llama.llama_decode(self.context, batch):
                raise RuntimeError(f"llama_decode gave {status}")
            self.cached += piece

    def prefill(self, text):
        """The seconds that it took."""
        self._keep(0)
        began = time.perf_counter()
        self._read(text)
        return time.perf_counter() - began

    def save_logits(self, text, path):
        self._keep(0)
        self._read(text, all_logits=True)
        numpy.save(path, numpy.ctypeslib.as_array(llama.llama_get_logits(self.context), (len(text), self.vocabulary)))

    def decode(self, text, count, temperature, seed, stop_tokens, looked_up):
        """Each pass's tokens and seconds, until there are `count`. Reading what the cache lacks is not timed."""
        pairs = enumerate(zip(self.cached, text[:-1], strict=False))
        self._keep(next((at for at, (one, other) in pairs if one != other), min(len(self.cached), len(text) - 1)))
        self._read(text[len(self.cached) : -1])
        sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        if temperature:
            llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_temp(temperature))
        draw = llama.llama_sampler_init_dist(seed) if temperature else llama.llama_sampler_init_greedy()
        llama.llama_sampler_chain_add(sampler, draw)
        passes, end, emitted = [], len(text) + count, []
        while len(text) < end and not set(emitted) & set(stop_tokens):
            began = time.perf_counter()
            draft, emitted = lookup(text, looked_up) if looked_up else [], []
            self._read([text[-1], *draft], all_logits=True)
            while emitted == draft[: len(emitted)]:
                emitted.append(llama.llama_sampler_sample(sampler, self.context, len(emitted)))
            text += emitted
            self._keep(len(text) - 1)
            passes.append((emitted, time.perf_counter() - began))
        llama.llama_sampler_free(sampler)
        return passes


def serve():
    llama._logger.set_verbose(False)
    engine = Engine(*json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), flush=True)


if __name__ == "__main__":
    serve()
