"""A tiny random model of every architecture in transformers, made to expose a runtime that is silently wrong.

Each keeps every kind of layer that its type has, and whatever only acts in a long context acts within 40 tokens.
"""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL_TYPES = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
UNREACHED = {
    "cannot generate from text": "blip blip-2 idefics instructblip instructblipvideo kosmos-2 pi0 pi05",
    "encoder and decoder": "diffusion_gemma florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder",
    "needs timm or scipy": "fast_vlm inkling_mm_model perception_lm",
    "needs a checkpoint's tables": "apertus1p5 chameleon emu3 granite4_vision",
    "the auto class refuses its config": "evolla",
}
MULTIMODAL_TYPES = [
    name
    for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if name not in " ".join(UNREACHED.values()).split()
]

VOCABULARY = 304
PLAIN_TOKENS = range(16, 272)  # special ids lie on both sides
HIDDEN, HEAD, LAYERS, POSITIONS, WINDOW = 64, 32, 4, 512, 7
TRAINED_POSITIONS = 32  # where scaled positions begin
MOST_PARAMETERS = 20_000_000
LAYER_OUTPUTS = r"(o|out|c|down)_proj|(output|attention|attn)\.dense|fc2|4h_to_h"

# A value, and the fields of any config that get it. A field that is None is a feature that is off, and stays so.
RULES = [
    # Sizes
    (VOCABULARY, "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    (VOCABULARY, "pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions model_max_length"),
    (HIDDEN, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim word_embed_proj_dim lru_width ple_embed_dim"),
    (HIDDEN, "hidden_size_global"),
    (48, "embedding_size input_embedding_size output_embedding_size"),
    (96, "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_ff dff"),
    (96, "dim_ff d_inner feed_forward_size mlp_dim dense_intermediate_size first_dense_intermediate_size"),
    (96, "mlp_only_intermediate_size"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers layers decoder_layers num_decoder_layers num_blocks depth"),
    (LAYERS, "encoder_layers num_encoder_layers"),
    (16, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank loop_gate_rank router_hidden_size"),
    (4, "pronunciation_embed_dim shape_embed_dim"),
    # Attention. A head that has its own size is not HIDDEN / heads wide.
    (4, "num_attention_heads num_heads n_head n_heads attention_heads swa_num_attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (HEAD, "head_dim swa_head_dim dim_head d_kv kv_channels attention_head_size"),
    (8, "rotary_dim qk_rope_head_dim"),
    (16, "qk_nope_head_dim kv_lora_rank o_lora_rank"),
    (24, "v_head_dim q_lora_rank query_pre_attn_scalar"),
    # Experts
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size shared_expert_intermediate_size"),
    (32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k zero_expert_num"),
    (2, "n_group num_expert_group topk_group o_groups"),
    (1, "first_k_dense_replace num_dense_layers num_shared_experts"),
    # Recurrences, whose inner width is 2 * HIDDEN
    (8, "mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank"),
    (16, "mamba_d_head mamba_head_dim linear_key_head_dim linear_head_dim"),
    (12, "state_size ssm_state_size mamba_d_state"),
    (2, "n_groups mamba_n_groups mamba_ngroups linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (24, "linear_value_head_dim"),
    # Kinds of layers take turns.
    (2, "sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers no_rope_layer_interval"),
    (2, "layer_group_size attn_layer_period max_window_layers interleave_moe_layer_step n_layers_per_attn_res_block"),
    (1, "attn_layer_offset"),
    ([0], "mlp_only_layers"),
    # What only acts in long contexts
    (WINDOW, "sliding_window sliding_window_size attention_window_size local_attention_window_len"),
    (2 * WINDOW, "local_attention"),
    (9, "attention_chunk_size keep_window_size floor_scale log_scaling_n_floor"),
    (8, "chunk_size mamba_chunk_size block_size index_topk indexer_budget"),
    (16, "rel_extent"),
    (TRAINED_POSITIONS, "original_max_position_embeddings"),
    (4, "index_block_size index_compression index_kpool"),
    (2, "index_topk_blocks indexer_compress_ratio"),
    (32, "index_n_heads indexer_n_heads"),  # with fewer, scores tie at the zero of their ReLU
    (HEAD, "index_head_dim indexer_head_dim"),
    # Caps that these small activations reach, and factors whose default of 1 hides them
    (5.0, "attn_logit_softcapping final_logit_softcapping logits_soft_cap output_logit_soft_cap"),
    (2.0, "swiglu_limit"),
    (1.5, "embedding_multiplier logits_scaling lm_head_multiplier key_multiplier logits_mup_width_multiplier"),
    (0.7, "residual_multiplier logit_scale attention_in_multiplier ssm_in_multiplier ssm_out_multiplier"),
    (0.3, "attention_multiplier log_scaling_alpha"),
    (True, "is_decoder"),
    (False, "tie_word_embeddings"),  # a tied random model repeats its last token
    # Other modalities: an image is 4 x 4 patches.
    (32, "image_size crop_size resolution base_channels latent_channels codebook_size num_embeddings"),
    (8, "patch_size num_filters"),
    (16, "num_position_embeddings num_patches position_embedding_size"),
    (4, "mm_tokens_per_image num_query_tokens latent_query_num"),
    (HIDDEN, "out_hidden_size text_hidden_size projection_dim projector_hidden_size output_dim output_channels"),
    (HIDDEN, "encoder_hidden_size adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size"),
    (HIDDEN, "projector_input_dim projector_output_dim projection_hidden_size projection_hidden_dim"),
    (HIDDEN, "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels codebook_dim"),
    (HIDDEN, "image_token_embed_dim vision_hidden_size"),
    (96, "alignment_intermediate_size projection_intermediate_size"),
    (1, "num_res_blocks num_global_layers conf_num_hidden_layers"),
    ([1, 3], "global_attn_indexes fullatt_block_indexes deepstack_visual_indexes intermediate_layers_indices"),
]
VALUES = {name: value for value, names in RULES for name in names.split()}

SLIDING, FULL, LINEAR, INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"
WINDOWED = dict(sliding_window=WINDOW)
SOME_WINDOWED = dict(WINDOWED, use_sliding_window=True)
DENSE_FIRST = ["dense", "sparse", "sparse", "sparse"]
UNGROUPED = dict(num_key_value_heads=4)
EXPERTS = dict(n_routed_experts=4, num_experts_per_tok=2, n_shared_experts=1)
GEMMA_SHARING = dict(num_hidden_layers=6, layer_types=[SLIDING, FULL] * 3, num_kv_shared_layers=2)
GEMMA4 = dict(GEMMA_SHARING, global_head_dim=48, use_double_wide_mlp=True, final_logit_softcapping=5.0)
GEMMA4_ASSISTANT = dict(
    num_kv_shared_layers=6, use_double_wide_mlp=False, enable_moe_block=False, hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=0,
)  # fmt: skip
YARN = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=TRAINED_POSITIONS)
LATENT_YARN = dict(rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=1.0))
QWEN4_INDEXER = dict(
    indexer_n_heads=32, indexer_kv_heads=1, indexer_head_dim=HEAD, indexer_budget=8, indexer_compress_ratio=2
)
QWEN4_NGRAMS = dict(ple_layer_ids=[1], eos_token_id=2, split_ngram_parts=2, heads_per_ngram=2)


def long_rope(pairs, **more):
    factors = dict(short_factor=[1.0] * pairs, long_factor=[1.5 + i for i in range(pairs)], factor=16.0)
    return dict(rope_type="longrope", original_max_position_embeddings=TRAINED_POSITIONS, **factors, **more)


def sections(*sizes, **more):
    return dict(rope_parameters=dict(rope_type="default", mrope_section=list(sizes), **more))


# What the rules cannot know, by the model_type of a config or sub-config.
OVERRIDES = {
    # Features that checkpoints use, or kinds of layers, that the default config leaves off
    "afmoe": dict(mup_enabled=True),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "cohere": dict(use_qk_norm=True),
    "cohere2_moe": dict(mlp_layer_types=DENSE_FIRST, prefix_dense_intermediate_size=96),
    "cohere_compass_text": dict(
        layer_types=[SLIDING, FULL] * 2,
        rope_parameters={SLIDING: dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2]), FULL: None},
    ),
    "dbrx": dict(
        attn_config=dict(clip_qkv=3.0, kv_n_heads=2, rope_theta=1e4),
        ffn_config=dict(ffn_hidden_size=32, moe_top_k=2)
    ),
    "deepseek_v2": EXPERTS | LATENT_YARN,
    "deepseek_v3": LATENT_YARN,
    "deepseek_v32": LATENT_YARN,
    "deepseek_v4": dict(
        layer_types=[SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"] * 2, num_hidden_layers=6,
        compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=8), index_topk=3,
        num_key_value_heads=1, partial_rotary_factor=0.25, rope_parameters=YARN,
    ),
    "dots1": EXPERTS,
    "falcon": dict(new_decoder_architecture=True, num_kv_heads=2),
    "falcon_h1": dict(mamba_d_ssm=2 * HIDDEN, mamba_rms_norm=True, ssm_multipliers=[0.7, 1.2, 0.8, 1.3, 0.9]),
    "gemma3n_text": dict(GEMMA_SHARING, activation_sparsity_pattern=[0.95] * 2 + [0.0] * 4),
    "gemma4_text": dict(
        GEMMA4, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32, attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gemma4_unified_text": dict(GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1),
    "glm4_moe": dict(use_qk_norm=True),
    "glm_moe_dsa": dict(indexer_types=["full", "shared"] * 2),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=WINDOW),
    "granite_swa": dict(layer_rope_theta=[0, 10000.0] * 2),
    "granitemoe_swa": dict(layer_rope_theta=[0, 10000.0] * 2),
    "granitemoehybrid": dict(layer_types=[LINEAR, FULL] * 2),
    "hunyuan_v1_dense": dict(head_dim=HEAD),
    "hunyuan_v1_moe": dict(head_dim=HEAD),
    "inkling_text": dict(mlp_layer_types=DENSE_FIRST, log_scaling_n_floor=9),
    "jamba": dict(expert_layer_period=3, expert_layer_offset=0),
    "kolibri1_1": dict(
        num_hidden_layers=6, layer_types=[SLIDING, INDEXED] * 3, index_layers=[1, 5],
        kv_source_layers=[0, 1, 2, 1, 4, 5], index_pool_size=16, index_num_heads=2, index_num_local_tokens=3,
        index_num_sink_tokens=2,
    ),
    "laguna": dict(layer_types=[FULL, SLIDING] * 2, num_attention_heads_per_layer=[4, 6] * 2),
    "lfm2": dict(layer_types=["conv", FULL] * 2, block_multiple_of=16),
    "lfm2_moe": dict(layer_types=["conv", FULL] * 2),
    "llama": dict(rope_parameters=dict(YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "mellum": dict(layer_types=[SLIDING, FULL] * 2, mlp_layer_types=DENSE_FIRST),
    "minimax_m3_vl_text": dict(
        layer_types=[FULL, INDEXED] * 2, mlp_layer_types=DENSE_FIRST, index_n_heads=2
    ),
    "ministral": dict(head_dim=HEAD, layer_types=[FULL, SLIDING] * 2),
    "phi3": dict(WINDOWED, rope_parameters=long_rope(8)),
    # transformers' generate() loses this one's context when the text passes the trained positions.
    "phi4_multimodal": dict(WINDOWED, original_max_position_embeddings=POSITIONS),
    "phimoe": dict(WINDOWED, rope_parameters=long_rope(8, short_mscale=1.1, long_mscale=1.3)),
    "qwen2": SOME_WINDOWED,
    "qwen2_moe": SOME_WINDOWED,
    "qwen3": SOME_WINDOWED,
    "qwen4_exp_text": QWEN4_INDEXER | QWEN4_NGRAMS,
    "qwen4_moe_text": QWEN4_NGRAMS,
    "smollm3": SOME_WINDOWED,
    "starcoder2": WINDOWED,
    "xlm": dict(causal=True),
    "zamba": dict(num_hidden_layers=5, layers_block_type=[LINEAR, LINEAR, "hybrid", LINEAR, "hybrid"]),
    "zamba2": dict(UNGROUPED, use_mem_rope=True, use_shared_attention_adapter=True),
    "zaya": dict(WINDOWED, layer_types=["hybrid_sliding", "hybrid"] * 2, num_experts_per_tok=1),
    # Sizes that must agree
    "dory": dict(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1, ngpt_alpha_init=0.4),
    "dots3_note_text": dict(
        swa_num_attention_heads=2, swa_num_key_value_heads=2, swa_q_lora_rank=24, swa_kv_lora_rank=24,
        swa_head_dim=HEAD, swa_qk_nope_head_dim=24, swa_v_head_dim=16,
    ),
    "gemma4_assistant": dict(text_config=GEMMA4_ASSISTANT, backbone_hidden_size=HIDDEN),
    "gemma4_unified_assistant": dict(text_config=GEMMA4_ASSISTANT, backbone_hidden_size=HIDDEN),
    "helium": dict(head_dim=16),
    "hrm_text": dict(num_hidden_layers=1, L_cycles=2, embedding_scale=1.5),  # each layer runs in every cycle
    "inkling2_loop_text": dict(num_hidden_layers=6, loop_layer_index_start=2, loop_layer_index_end=4),
    "longcat_flash": dict(num_layers=2, head_dim=8, qk_head_dim=24),  # a layer attends twice
    "mamba2": dict(num_heads=8, head_dim=16),
    "mllama_text_model": dict(cross_attention_layers=[1, 3]),
    "nemotron": dict(num_key_value_heads=2),
    "reformer": dict(axial_pos_shape=[16, 32], axial_pos_embds_dim=[16, 48], hash_seed=0),
    "xlstm": dict(qk_dim_factor=1.0),  # its cache rounds widths up to 64, and its layers do not
    "xlnet": dict(d_head=16),
    "xmod": dict(default_language="en_XX"),
    # Images
    "gemma3n": dict(
        vision_soft_tokens_per_image=4, vision_config=dict(vocab_offset=288, vocab_size=8), image_token_id=289,
        audio_config=dict(vocab_offset=296, vocab_size=8), audio_token_id=297,
    ),
    "gemma4": dict(vision_config=dict(pooling_kernel_size=2)),
    "gemma4_unified": dict(
        vision_config=dict(pooling_kernel_size=2, mm_embed_dim=HIDDEN, output_proj_dims=HIDDEN, mm_posemb_size=16)
    ),
    "llama4_vision_model": dict(vision_output_dim=HIDDEN, intermediate_size=4 * HIDDEN),
    "mllama_vision_model": dict(vision_output_dim=3 * HIDDEN),
    "pixtral": dict(head_dim=16),
    "qwen2_vl_text": sections(2, 3, 3),
    "qwen2_5_vl_text": sections(2, 3, 3),
    "qwen2_5_omni_text": sections(2, 3, 3),
    "glm4v_text": sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm4v_moe_text": sections(2, 1, 1),
    "glm_ocr_text": sections(2, 3, 3),
    "paddleocr_vl_text": sections(4, 6, 6),
    "cosmos3_edge_text": sections(6, 5, 5),
    "hy_v4_vl_text": sections(2, 1, 1),
    "hunyuan_vl_text": dict(sections(4, 4, 4, 4), head_dim=HEAD),
    "ernie4_5_vl_moe_text": dict(sections(3, 3, 2), moe_intermediate_size=[32, 16]),
    "deepseek_ocr2_text": dict(EXPERTS, mlp_layer_types=DENSE_FIRST),
    "glm5_next_text": dict(qk_rope_head_dim=0, head_dim=0),
    "mistral4": dict(rope_parameters=dict(YARN, rope_theta=1e4, llama_4_scaling_beta=0.1)),
    "molmo2_adapter": dict(vision_feature_layer=[3, 1]),
    "molmo3_adapter": dict(vision_feature_layer=[3, 1]),
    "muse_spark_audio": dict(hidden_sizes=[16, 16, 32, HIDDEN]),
    "step3p5": dict(WINDOWED, layer_types=[FULL, SLIDING] * 2),
    "qwen2_5_omni_thinker": dict(vision_start_token_id=VOCABULARY - 1),
    "qwen3_omni_moe_thinker": dict(vision_start_token_id=VOCABULARY - 1),
}  # fmt: skip


def tiny_model(model_type, seed=0, **overrides):
    """One of CAUSAL_TYPES. Overrides are fields of its config; a dict for a sub-config changes the fields it names."""
    return build(transformers.AutoModelForCausalLM, model_type, seed, overrides)


def tiny_multimodal(model_type, seed=0, **overrides):
    """One of MULTIMODAL_TYPES, with its towers."""
    return build(transformers.AutoModelForImageTextToText, model_type, seed, overrides)


def build(auto_class, model_type, seed, overrides):
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], {}, overrides, {})
    if model_type == "gemma3n":
        vars(config)["vision_config"] = tower_without_timm(config.vision_config)  # setattr would refuse its class
    if model_type.startswith("musicgen"):  # the auto class hands the decoder the whole config, which it cannot read
        config = config.decoder
        auto_class = getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    create = getattr(auto_class, "from_config", None) or auto_class._from_config
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):  # a size that the rules miss must not fill the memory
            count = create(copy.deepcopy(config)).num_parameters()
        if count > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count:,} parameters")
        torch.manual_seed(seed)
        model = create(config, dtype=torch.float32).eval()
        redraw(model)
    model.generation_config = transformers.GenerationConfig()
    return model


def tower_without_timm(config):
    """A small convolutional stand-in for Gemma 3n's MobileNet, which only timm has. It gives 4 tokens an image."""
    kept = {name: getattr(config, name) for name in ("hidden_size", "vocab_size", "vocab_offset", "rms_norm_eps")}
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, HIDDEN], depths=[1, 1, 1], **kept)


def tiny_config(config_class, given, overrides, special_ids):
    """`given` is what the parent config sets by default; `special_ids` maps real ids to tiny ones for all parts."""
    overrides = merged(OVERRIDES.get(config_class.model_type, {}), overrides)
    parts = {}
    for name, spec in config_class.sub_configs_defaults.items():
        if name in overrides or not spec.optional:
            part, part_class = dict(overrides.pop(name, {})), spec.config_class
            if part_class is transformers.AutoConfig:
                part_class = transformers.CONFIG_MAPPING[part.pop("model_type", spec.model_type)]
            parts[name] = tiny_config(part_class, spec.init_kwargs, part, special_ids)
    default = vars(config_class(**copy.deepcopy(given | parts)))
    layers = overrides.get("num_hidden_layers", LAYERS)
    options = dict(given)
    for field in dataclasses.fields(config_class):
        value = default.get(config_class.attribute_map.get(field.name, field.name))
        if value is not None and (small := shrunk(field.name, value, layers, special_ids)) is not None:
            options[field.name] = small
    if "kv_lora_rank" in default:
        options |= UNGROUPED  # latent attention expands to every head
    return config_class(**copy.deepcopy(options | overrides) | parts)  # configs write into the dicts they are given


def merged(first, second):
    both = first | second
    for name in first.keys() & second.keys():
        if name.endswith("_config"):
            both[name] = merged(first[name], second[name])
    return both


def shrunk(name, value, layers, special_ids):
    """The tiny value of a field, or None to leave it to its config."""
    if name in VALUES:
        repeats = name in ("image_size", "patch_size") and not isinstance(value, int)
        return [VALUES[name]] * len(value) if repeats else VALUES[name]
    if re.search(r"token_(id|index)s?$|(?<!layer)(?<!task)_id$", name) and not isinstance(value, bool):
        if not isinstance(value, int):
            return [shrunk(name, each, layers, special_ids) for each in value]
        if value < PLAIN_TOKENS.start:
            return value
        return special_ids.setdefault(value, PLAIN_TOKENS.stop + len(special_ids))
    if name in ("layer_types", "layers_block_type", "mlp_layer_types", "indexer_types", "layer_rope_theta"):
        kinds = list(dict.fromkeys(value))
        if len(kinds) > 1:
            return (kinds + kinds[-1:] * layers if name == "mlp_layer_types" else kinds * layers)[:layers]
    if name == "rope_parameters" and "original_max_position_embeddings" in value:
        return value | dict(original_max_position_embeddings=TRAINED_POSITIONS, factor=POSITIONS / TRAINED_POSITIONS)
    return None


@torch.no_grad()
def redraw(model):
    """transformers starts most weights so small, or so even, that a fault in a layer would not change a token.

    What is the same for every text (biases, token types, the means of activations) stays small, and a layer adds less
    than it was given. Otherwise these drown the text, and a model that normalizes after each layer repeats one token.
    """
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            if name == "A_log":  # a long memory, so that a wrong state shows many tokens later
                weight.uniform_(-4, 0)
            elif name == "dt_bias":
                weight.normal_(-1, 0.5)
            elif "sink" in name or (name.endswith("gate") and not weight.any()):
                weight.normal_(1, 1)
            elif weight.squeeze().dim() < 2 or "Norm" in type(module).__name__:
                weight += (0.2 * weight.abs().mean() or 0.05) * torch.randn_like(weight)
            elif isinstance(module, torch.nn.Embedding):
                weight.normal_(0, (0.1 if "token_type" in path else 1) / float(getattr(module, "embed_scale", 1)))
            else:
                gain = 0.75 if re.search(LAYER_OUTPUTS, f"{path}.{name}") else 1.5
                inputs = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
                weight.normal_(0, gain / inputs**0.5)
                if isinstance(module, torch.nn.Linear):
                    weight -= weight.mean(-1, keepdim=True)
        for name, buffer in module.named_buffers(recurse=False):
            if name == "tid2eid":  # DeepSeek V4's table of each token's experts
                buffer.copy_(torch.rand(len(buffer), VALUES["num_experts"]).topk(buffer.shape[1]).indices)
            elif re.search("_bias$|_scalar$", name) and name in module.state_dict():
                buffer += 0.1 * torch.randn_like(buffer)
        if getattr(module, "out_features", None) == VOCABULARY:  # a stray image or padding token has side effects
            module.weight[: PLAIN_TOKENS.start] = module.weight[PLAIN_TOKENS.stop :] = 0
