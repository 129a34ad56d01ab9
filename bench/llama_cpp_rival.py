"""llama.cpp as a contender, on the same weights in float16. It needs `llama-cpp-python` and `gguf`."""

import importlib.util
import json
import math

import torch

from specops.comparison import Stopwatch

LOOKED_UP = 2  # tokens a step: what its documentation advises for a CPU


def absence(model):
    if missing := [name for name in ("llama_cpp", "gguf") if importlib.util.find_spec(name) is None]:
        return f"{missing[0]} is not installed"
    if model.device.type != "cpu" or model.config.model_type != "llama":
        return "it is compared only for Llama models on a CPU"
    return None


def write_gguf(model, tokenizer, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")  # never used, as we pass token ids
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"][0])])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.detach().to(torch.float16 if weight.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """It takes one request at a time, and cancels it after `most` tokens."""

    def __init__(self, path, positions, lookup=False, most=math.inf):
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        drafter = LlamaPromptLookupDecoding(num_pred_tokens=LOOKED_UP) if lookup else None
        self.most, threads = most, torch.get_num_threads()
        self.engine = Llama(
            str(path), n_ctx=positions, n_threads=threads, n_threads_batch=threads, seed=0, verbose=False,
            draft_model=drafter, logits_all=lookup, use_mmap=False,  # mapped weights are slower
        )  # fmt: skip

    def run(self, requests):
        (request,), engine, pending, stopwatch = requests, self.engine, [], Stopwatch(requests)

        def next_pass(tokens):  # it yields tokens one by one, so only this shows where a pass ended
            if pending:
                stopwatch.add([pending])
                pending.clear()
            type(engine).eval(engine, tokens)

        engine.eval, sampling, most = next_pass, request.sampling, min(request.room, self.most)
        tokens = engine.generate(request.tokens.copy(), temp=sampling.temperature, top_k=0, top_p=1.0, min_p=0.0)
        for count, token in enumerate(tokens, 1):
            pending.append(token)
            if token in sampling.stop_tokens or count == most:
                break
        stopwatch.add([pending])
        request.finish("cancelled")  # unless it has a reason already
