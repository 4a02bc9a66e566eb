"""The model types of transformers, each as settings of our model and a table of names."""

import re
from typing import Any, NamedTuple

HEAD = "lm_head.weight"


class ModelType(NamedTuple):
    name: str
    architecture: str
    shape: dict[str, Any]
    """The settings of ours that all its models share."""
    fields: dict[str, str]
    """Ours, and theirs with the same meaning. `hidden` is the number of the MLP's units."""
    defaults: dict[str, Any]
    """What transformers takes for the fields that a config.json leaves out."""
    fixed: dict[str, Any]
    """Fields of theirs that we have one value for."""
    activations: dict[str, tuple[str, ...]]
    """Their names for each of ours; an export takes the first."""
    modules: dict[str, str]
    """Ours by dotted name, and theirs that stand side by side in it, after `prefix`."""
    prefix: str = "model."
    layer: str = "layers.{}."
    transposed: bool = True
    """Whether the matrices of a layer are [out, in]."""
    mirrored: bool = False
    """Whether RoPE turns the other way."""


UNGATED = {
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "gelu": ("gelu",),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "silu": ("silu", "swish"),
}
GPT2 = ModelType(
    "gpt2",
    "GPT2LMHeadModel",
    shape={"norm": "layer", "embedding_norm": False, "final_norm": True}
    | dict.fromkeys(("attention_bias", "mlp_bias", "norm_gain", "norm_bias"), True),
    fields={
        "vocab_size": "vocab_size",
        "context": "n_positions",
        "width": "n_embd",
        "hidden": "n_inner",
        "layers": "n_layer",
        "heads": "n_head",
        "norm_eps": "layer_norm_epsilon",
        "activation": "activation_function",
        "tied": "tie_word_embeddings",
    },
    defaults={"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    activations=UNGATED,
    modules={
        "token": "wte",
        "position": "wpe",
        "final_norm": "ln_f",
        "blocks.attention_norm": "ln_1",
        "blocks.qkv": "attn.c_attn",
        "blocks.project": "attn.c_proj",
        "blocks.mlp_norm": "ln_2",
        "blocks.mlp.up": "mlp.c_fc",
        "blocks.mlp.down": "mlp.c_proj",
    },
    prefix="transformer.",
    layer="h.{}.",
    transposed=False,
)

ROTARY = {"position": "rope", "final_norm": True}
SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
    "activation": "hidden_act",
    "tied": "tie_word_embeddings",
}
BIASED = SIZES | {"attention_bias": "attention_bias"}
USUAL = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu"}
USUAL |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
LLAMA = ModelType(
    "llama",
    "LlamaForCausalLM",
    shape=ROTARY | {"embedding_norm": False, "norm_gain": True},
    fields=BIASED | {"mlp_bias": "mlp_bias"},
    defaults=USUAL | {"bos_token_id": 1, "eos_token_id": 2},
    fixed={},
    activations={"swiglu": ("silu", "swish"), "geglu": ("gelu",)},
    modules={
        "token": "embed_tokens",
        "final_norm": "norm",
        "blocks.attention_norm": "input_layernorm",
        "blocks.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "blocks.query_gain": "self_attn.q_norm",
        "blocks.key_gain": "self_attn.k_norm",
        "blocks.project": "self_attn.o_proj",
        "blocks.mlp_norm": "post_attention_layernorm",
        "blocks.mlp.up": "mlp.gate_proj mlp.up_proj",
        "blocks.mlp.down": "mlp.down_proj",
    },
)
QWEN2 = LLAMA._replace(
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    shape=LLAMA.shape | {"qkv_bias": True},
    fields=SIZES,
    defaults=USUAL | {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    fixed={"use_sliding_window": False},
)
QWEN3 = QWEN2._replace(
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    shape=LLAMA.shape | {"qk_norm": True, "qk_gain": True},
    fields=BIASED,
    defaults=QWEN2.defaults | {"head_dim": 128},
)
NANOCHAT = ModelType(
    "nanochat",
    "NanoChatForCausalLM",
    shape=ROTARY | {"qk_norm": True},
    fields=BIASED | {"logit_softcap": "final_logit_softcapping"},
    defaults=USUAL
    | {"hidden_act": "relu2", "final_logit_softcapping": 15, "bos_token_id": 0, "eos_token_id": 1},
    fixed={},
    activations=UNGATED,
    modules=LLAMA.modules | {"blocks.mlp.up": "mlp.fc1", "blocks.mlp.down": "mlp.fc2"},
    mirrored=True,
)
TYPES = {kind.name: kind for kind in (GPT2, LLAMA, QWEN2, QWEN3, NANOCHAT)}

# Fields that any config.json may have, and their only value that we can follow.
PLAIN = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "use_mrope": False,
    "attention_bias": False,
    "mlp_bias": False,
}
# Fields that change no logit: labels, precision, training, tokens, other heads and generation.
IGNORED = re.compile(
    r"""_.* | model_type | architectures | .*_version | transformers\.js_config | unsloth_.*
    | is_llama_config | is_decoder | id2label | label2id | num_labels | problem_type | n_ctx
    | n_special | predict_special_tokens | finetuning_task | task_specific_params | summary_.*
    | (torch_)?dtype | use_bfloat16 | reorder_and_upcast_attn | torchscript | tf_legacy_loss
    | .*_pdrop | attention_dropout | initializer_range | pretraining_tp | gradient_checkpointing
    | chunk_size_feed_forward | tie_encoder_decoder | use_cache | output_.* | return_dict.*
    | .*_token_id | tokenizer_class | max_window_layers | (max|min)_length | do_sample
    | temperature | top_[kp] | typical_p | num_beam.* | num_return_sequences | early_stopping
    | .*_penalty | .*no_repeat_ngram_size | remove_invalid_values""",
    re.VERBOSE,
)
# Arrays that older versions stored and compute anew, and the head of another task.
UNUSED = re.compile(r".*(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq)|multiple_choice_head\..*")
