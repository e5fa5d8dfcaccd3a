"""The model types, each as a row that says how it differs from one before it."""

from jax_moe_comm._checkpoints import sources
from jax_moe_comm._checkpoints.config import Config
from jax_moe_comm._checkpoints.keys import (
    choice,
    count,
    flag,
    if_fp8,
    if_zero,
    in_first_layers,
    integer,
    limit,
    number,
    only,
    part,
    product,
    shared,
)
from jax_moe_comm._checkpoints.model import Model
from jax_moe_comm._checkpoints.sources import FUSED, Source, either, named, stacked
from jax_moe_comm._parts.experts import ClampedSwiGLU, GeGLU, SquaredReLU, SwiGLU
from jax_moe_comm._parts.routers import Router

# Experts.

_SILU = ("silu", "swish")
_WITH_TANH = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
_KINDS = (
    dict.fromkeys(_SILU, SwiGLU())
    | dict.fromkeys(("gelu", "gelu_python"), GeGLU())
    | dict.fromkeys(_WITH_TANH, GeGLU(approximate=True))
)
_BY_HIDDEN_ACT = only({"mlp_bias": [False]}, choice("hidden_act", _KINDS, absent=SwiGLU()))
# The fp8 experts of transformers obey these keys whatever the model type, and no others do.
_KEYS_OF_FP8 = {"hidden_activation": _SILU} | dict.fromkeys(
    ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap"), ()
)
_ONLY_SILU = {"hidden_act": _SILU, "mlp_bias": [False]}
_CLAMPED = part(SwiGLU, limit=number("swiglu_limit", absent=10.0))
_LIMIT_AND_ALPHA = {
    "limit": number("swiglu_limit", absent=7.0),
    "alpha": number("swiglu_alpha", absent=1.702),
}
_CLAMPED_SILU = only(
    _ONLY_SILU,
    part(SwiGLU, limit=limit("swiglu_limits", "expert_swiglu_limit_list"), clamps_silu=True),
)
_SHARED_CLAMPED_SILU = part(
    SwiGLU, limit=limit("swiglu_limits_shared", "share_expert_swiglu_limit_list"), clamps_silu=True
)

# Sizes.

_WIDTH, _MOE_WIDTH = integer("intermediate_size"), integer("moe_intermediate_size")
_MOE_OR_DENSE_WIDTH = integer("moe_intermediate_size", "intermediate_size")
_NUM_EXPERTS = integer("num_experts")
_PREFERS_LOCAL = integer("num_local_experts", "num_experts")
_PREFERS_NUM_EXPERTS = integer("num_experts", "num_local_experts")
_SHARED_WIDTH = count("shared_expert_intermediate_size")
_N_SHARED = product(count("n_shared_experts"), _MOE_WIDTH)
_NUM_SHARED = product(count("num_shared_experts"), _MOE_WIDTH)
_NEMOTRON_SHARED = count("moe_shared_expert_intermediate_size")
_KIMI_SHARED = product(count("num_shared_experts", "n_shared_experts"), _MOE_WIDTH)
# transformers skips OpenAI's key and takes 4, so by itself that key may only say the same.
_GPT_OSS_TOP_K = only({"experts_per_token": [4]}, integer("experts_per_token"))
_NORMALIZES, _MAY_NORMALIZE = (flag("norm_topk_prob", absent=each) for each in (True, False))

# Routers.

_SCALE = number("routed_scaling_factor")
_BIASED = {"score": "sigmoid", "selection_bias": True}
_GROUPS = {
    "num_groups": integer("n_group", null=1),
    "top_groups": integer("topk_group", null=only({"n_group": [1]}, None)),
}
# transformers skips these two, but the code that comes with DeepSeek's models obeys them.
_AS_DEEPSEEK_V3 = {"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"]}
_IN_GROUPS = _BIASED | _GROUPS | {"scale": _SCALE}
_NO_JITTER = {"router_jitter_noise": [0]}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_V4 = {"score": choice("scoring_func", _SCORES, absent="sqrt_softplus"), "scale": _SCALE}
_V4_BY_TOKEN = part(Router, **_V4, vocab_size=integer("vocab_size"))
_V4_BY_SCORE = part(Router, **_V4, selection_bias=True)
_COHERE_SCALE = choice("shared_expert_combination_strategy", {"sum": 1.0, "average": 0.5}, 0.5)

# The rows that others start from.

_PLAIN = Model(
    {
        "hidden_size": integer("hidden_size"),
        "intermediate_size": _WIDTH,
        "num_experts": _PREFERS_LOCAL,
        "top_k": integer("num_experts_per_tok"),
        "normalize_top_k": True,
        "router": Router(),
        "experts": if_fp8(only(_KEYS_OF_FP8, _BY_HIDDEN_ACT), _BY_HIDDEN_ACT),
        "shared_experts": None,
    }
)
_NARROW = _PLAIN.but(intermediate_size=_MOE_WIDTH, num_experts=_NUM_EXPERTS)
_MIXTRAL = _PLAIN.but(num_experts=_PREFERS_NUM_EXPERTS, router=only(_NO_JITTER, Router()))
_OLMOE = _PLAIN.but(normalize_top_k=_MAY_NORMALIZE)
_GRANITE_SHARED = _PLAIN.but(
    shared_experts=shared(count("shared_intermediate_size")), beside=("shared_mlp",)
)
_QWEN3 = _PLAIN.but(intermediate_size=_MOE_OR_DENSE_WIDTH, normalize_top_k=_MAY_NORMALIZE)
_QWEN2 = _QWEN3.but(
    num_experts=_PREFERS_NUM_EXPERTS, shared_experts=shared(_SHARED_WIDTH, gated=True)
)
_QWEN3_NEXT = _QWEN2.but(normalize_top_k=_NORMALIZES)
_DEEPSEEK_V3 = _PLAIN.but(
    intermediate_size=_MOE_OR_DENSE_WIDTH,
    num_experts=integer("num_local_experts", "n_routed_experts"),
    normalize_top_k=_NORMALIZES,
    router=only(_AS_DEEPSEEK_V3, part(Router, **_IN_GROUPS)),
    shared_experts=shared(_N_SHARED),
)
_DEEPSEEK_V32 = _DEEPSEEK_V3.but(
    num_experts=integer("num_local_experts", "num_experts", "n_routed_experts")
)
_SARVAM = _DEEPSEEK_V32.but(shared_experts=shared(_KIMI_SHARED))
_DEEPSEEK_V2 = _DEEPSEEK_V3.but(
    num_experts=integer("num_experts", "n_routed_experts"),
    normalize_top_k=False,
    router=choice(
        "topk_method",
        {
            "greedy": part(Router, scale=_SCALE),
            "group_limited_greedy": part(Router, **_GROUPS, scores_per_group=1, scale=_SCALE),
        },
        absent=part(Router, scale=_SCALE),
    ),
)
_HY_V4 = _DEEPSEEK_V3.but(experts=_CLAMPED, shared_experts=shared(_N_SHARED, kind=_BY_HIDDEN_ACT))
_KIMI_LINEAR = _DEEPSEEK_V3.but(
    num_experts=_PREFERS_NUM_EXPERTS,
    top_k=integer("num_experts_per_token", "num_experts_per_tok"),
    normalize_top_k=flag("moe_renormalize", "norm_topk_prob", absent=True),
    router=part(Router, **_IN_GROUPS | {"num_groups": integer("num_expert_group", "n_group")}),
    shared_experts=shared(_KIMI_SHARED),
)
_KOLIBRI = _NARROW.but(
    num_experts=_PREFERS_LOCAL,
    normalize_top_k=_MAY_NORMALIZE,
    router=part(Router, **_BIASED, selects_by_logits=True),
    shared_experts=shared(_SHARED_WIDTH),
    sources={"selection_bias": named("gate.e_score_correction_bias", "moe.router.expert_bias")},
    beside=("moe",),
)

MODELS = {
    "mixtral": _MIXTRAL,
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL.but(router=only(_NO_JITTER, part(Router, **_BIASED))),
    "minimax_m3_vl_text": _MIXTRAL.but(
        router=part(Router, **_BIASED, scale=_SCALE),
        experts=part(ClampedSwiGLU, **_LIMIT_AND_ALPHA, biases=False),
        shared_experts=shared(count("shared_intermediate_size")),
    ),
    "olmoe": _OLMOE,
    "flex_olmo": _OLMOE,
    "jamba": _PLAIN.but(normalize_top_k=False),
    "granitemoe": _PLAIN,
    "granitemoeshared": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_SHARED,
    "granitemoe_swa": _GRANITE_SHARED,
    "hunyuan_v1_moe": _PLAIN.but(
        top_k=integer("num_experts_per_tok", "moe_topk"), shared_experts=shared(_WIDTH)
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_moe_text": _QWEN2.but(normalize_top_k=True),
    "qwen3_omni_moe_text": _NARROW.but(normalize_top_k=_NORMALIZES),
    "qwen3_vl_moe_text": _QWEN3.but(normalize_top_k=True, sources=stacked(*FUSED, None)),
    "qwen4_exp_text": _QWEN3_NEXT,
    "qwen4_moe_text": _QWEN3_NEXT,
    "mellum": _QWEN3.but(normalize_top_k=_NORMALIZES),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_ocr2_text": _DEEPSEEK_V2,
    "unlimited_ocr_text": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": _DEEPSEEK_V3,
    "glm4_moe_lite": _DEEPSEEK_V3,
    "glm4v_moe_text": _DEEPSEEK_V3,
    "minicpm5_moe": _DEEPSEEK_V3,
    "solar_open": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "glm_moe_dsa": _DEEPSEEK_V32,
    "param2moe": _SARVAM,
    "sarvam_mla": _SARVAM,
    "sarvam_moe": _SARVAM,
    "glm5_next_text": _DEEPSEEK_V3.but(experts=only(_ONLY_SILU, _CLAMPED)),
    "dots1": _DEEPSEEK_V3.but(normalize_top_k=_MAY_NORMALIZE),
    "dots3_note_text": _DEEPSEEK_V3.but(
        shared_experts=shared(
            product(
                count("n_shared_experts"),
                integer("moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"),
            )
        )
    ),
    # Its groups give the experts outside them a score of 0, which a negative bias lets win.
    "axk2": _DEEPSEEK_V3.but(router=only({"n_group": [1]}, part(Router, **_BIASED, scale=_SCALE))),
    "beam": _DEEPSEEK_V3.but(num_experts=_NUM_EXPERTS, shared_experts=None),
    "exaone_moe": _DEEPSEEK_V3.but(num_experts=_NUM_EXPERTS, shared_experts=shared(_NUM_SHARED)),
    "mimo_v2_flash": _DEEPSEEK_V3.but(
        router=part(Router, **_IN_GROUPS | {"scale": number("routed_scaling_factor", null=1.0)}),
        shared_experts=None,
    ),
    "mistral4": _DEEPSEEK_V3.but(router=part(Router, **_GROUPS, scale=_SCALE)),
    "mistral_large4_text": _DEEPSEEK_V32.but(
        normalize_top_k=True,
        router=part(Router, **_GROUPS, scale=_SCALE),
        beside=("gate", "experts", "shared_experts"),
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl_text": _HY_V4,
    "kimi_linear": _KIMI_LINEAR,
    "bailing_hybrid": _KIMI_LINEAR.but(
        experts=_CLAMPED_SILU, shared_experts=shared(_KIMI_SHARED, kind=_SHARED_CLAMPED_SILU)
    ),
    "nemotron_h": _DEEPSEEK_V3.but(
        experts=only({"mlp_hidden_act": ["relu2"], "mlp_bias": [False]}, SquaredReLU()),
        shared_experts=shared(if_zero(_NEMOTRON_SHARED, _WIDTH, _NEMOTRON_SHARED)),
        latent_size=integer("moe_latent_size", absent=None, null=None),
    ),
    "deepseek_v4": _DEEPSEEK_V3.but(
        intermediate_size=integer("intermediate_size", "moe_intermediate_size"),
        normalize_top_k=True,
        router=choice(
            "mlp_layer_types",
            {"hash_moe": _V4_BY_TOKEN, "moe": _V4_BY_SCORE},
            absent=in_first_layers(
                integer("num_hash_layers", low=0, absent=3, null=3), _V4_BY_TOKEN, _V4_BY_SCORE
            ),
        ),
        experts=only(_ONLY_SILU, _CLAMPED),
        shared_experts=shared(integer("intermediate_size", "moe_intermediate_size")),
        sources={"selection_bias": named("gate.e_score_correction_bias", "gate.bias")},
    ),
    "afmoe": _NARROW.but(
        router=part(Router, **_BIASED, scale=number("route_scale")),
        shared_experts=shared(_NUM_SHARED),
    ),
    "hy_v3": _NARROW.but(
        num_experts=_PREFERS_LOCAL,
        router=part(Router, **_BIASED, scale=number("router_scaling_factor")),
        shared_experts=shared(if_zero(_NUM_SHARED, _WIDTH, _NUM_SHARED)),
    ),
    "ernie4_5_moe": _NARROW.but(
        num_experts=integer("num_experts", "moe_num_experts"),
        top_k=integer("num_experts_per_tok", "moe_k"),
        router=only({"moe_norm_min": [1e-12]}, Router(selection_bias=True)),
        shared_experts=shared(product(count("moe_num_shared_experts"), _MOE_WIDTH)),
    ),
    "lara_mini": _NARROW.but(normalize_top_k=_NORMALIZES, shared_experts=shared(_SHARED_WIDTH)),
    "flint": _NARROW.but(
        normalize_top_k=_NORMALIZES,
        router=Router(score="sigmoid"),
        shared_experts=shared(_SHARED_WIDTH),
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI,
    "laguna": _NARROW.but(
        router=only(
            {"moe_apply_router_weight_on_input": [False]},
            part(
                Router,
                **_BIASED,
                logit_cap=limit("moe_router_logit_softcapping"),
                scale=number("moe_routed_scaling_factor"),
            ),
        ),
        shared_experts=shared(_SHARED_WIDTH),
    ),
    "lfm2_moe": _NARROW.but(
        normalize_top_k=_NORMALIZES,
        router=part(
            Router,
            score="sigmoid",
            selection_bias=flag("use_expert_bias", absent=True),
            epsilon=1e-6,
            scale=_SCALE,
        ),
        experts=SwiGLU(),
    ),
    "longcat_flash": _PLAIN.but(
        intermediate_size=integer("moe_intermediate_size", "expert_ffn_hidden_size"),
        num_experts=integer("num_local_experts", "n_routed_experts"),
        top_k=integer("num_experts_per_tok", "moe_topk"),
        normalize_top_k=False,
        router=only(
            {"zero_expert_type": ["identity"]},
            part(
                Router, selection_bias=True, identity_experts=count("zero_expert_num"), scale=_SCALE
            ),
        ),
    ),
    "cohere2_moe": _PLAIN.but(
        num_experts=_NUM_EXPERTS,
        normalize_top_k=choice(
            "expert_selection_fn", {"softmax": True, "sigmoid": _NORMALIZES}, absent=True
        ),
        router=part(
            Router,
            score=choice("expert_selection_fn", _SCORES, absent="softmax"),
            scale=if_zero(count("num_shared_experts"), 1.0, _COHERE_SCALE),
        ),
        shared_experts=shared(product(count("num_shared_experts"), _WIDTH), scale=_COHERE_SCALE),
    ),
    "step3p5": _NARROW.but(
        num_experts=integer("moe_num_experts", "n_routed_experts"),
        top_k=integer("moe_top_k", "num_experts_per_tok"),
        router=part(Router, **_BIASED, scale=number("moe_router_scaling_factor")),
        experts=_CLAMPED_SILU,
        shared_experts=shared(
            count("share_expert_dims", "share_expert_dim"), kind=_SHARED_CLAMPED_SILU
        ),
        sources=either(
            sources.USUAL,
            {name: named(f"{name}_proj.weight") for name in ("gate", "up", "down")},
            {"selection_bias": named("router_bias")},
        ),
        beside=("share_expert",),
    ),
    "aria_text": _PLAIN.but(
        num_experts=integer("moe_num_experts"),
        top_k=integer("moe_topk"),
        experts=SwiGLU(),
        shared_experts=shared(
            product(count("moe_num_shared_experts"), _WIDTH), kind=_BY_HIDDEN_ACT
        ),
        sources=either(
            stacked(*FUSED, False), stacked("experts.fc1.weight", "experts.fc2.weight", False)
        ),
    ),
    "dbrx": _PLAIN.but(
        hidden_size=integer("hidden_size", "d_model"),
        intermediate_size=integer("ffn_config.ffn_hidden_size"),
        num_experts=integer("ffn_config.moe_num_experts"),
        top_k=integer("ffn_config.moe_top_k"),
        normalize_top_k=choice(
            "ffn_config.moe_normalize_expert_weights", {1: True, None: False}, absent=True
        ),
        router=only({"ffn_config.moe_jitter_eps": [0]}, Router()),
        experts=choice("ffn_config.ffn_act_fn.name", _KINDS, absent=SwiGLU()),
        sources={
            "gate": [Source("experts.mlp.w1", is_flat=True)],
            "up": [Source("experts.mlp.v1", is_flat=True)],
            "down": [Source("experts.mlp.w2", False, is_flat=True)],
        },
    ),
    "gpt_oss": _PLAIN.but(
        num_experts=_PREFERS_NUM_EXPERTS,
        top_k=integer("num_experts_per_tok", absent=_GPT_OSS_TOP_K, null=_GPT_OSS_TOP_K),
        router=Router(logit_bias=True),
        experts=only({"hidden_act": _SILU}, part(ClampedSwiGLU, **_LIMIT_AND_ALPHA)),
        sources={
            "gate": [Source("experts.gate_up_proj", False, "even")],
            "up": [Source("experts.gate_up_proj", False, "odd")],
            "down": [Source("experts.down_proj", False)],
            "gate_bias": [Source("experts.gate_up_proj_bias", False, "even")],
            "up_bias": [Source("experts.gate_up_proj_bias", False, "odd")],
            "down_bias": [Source("experts.down_proj_bias", False)],
        },
    ),
    "llama4_text": _PLAIN.but(
        normalize_top_k=False,
        router=Router(score="sigmoid", weight_inputs=True),
        shared_experts=shared(_WIDTH),
        sources=stacked(*FUSED, False),
    ),
}

# The types that the layer cannot express, each with the feature that it lacks.
_SOFT_CAPS = "experts whose gate and up are soft-capped"
_GEMMA_ROUTER = "a router with its own input, a norm, and a scale for each expert"
LACKING = {
    "axk1": "a norm after the sum of the experts",
    "diffusion_gemma_text": _GEMMA_ROUTER,
    "doge": "experts of a single unit, chosen by product keys",
    "ergo": "a norm after each expert",
    "ernie4_5_vl_moe_text": "a second set of experts, for images",
    "gemma4_text": _GEMMA_ROUTER,
    "inkling_text": "shared experts that the router weights together with the others",
    "inkling2_text": _SOFT_CAPS,
    "inkling2_loop_text": _SOFT_CAPS,
    "jetmoe": "a bias on the sum of the experts",
    "muse_spark_text": "a norm after the latent projection",
    "phimoe": "SparseMixer routing",
    "zaya": "a router that is a network with state from earlier layers",
}


def model_of(config: Config) -> Model:
    name = config.get("model_type")
    if name in list(LACKING):
        raise ValueError(
            f"{config.file} has the model type {name!r}, which needs what the layer lacks: "
            f"{LACKING[name]}"
        )
    if name not in list(MODELS):
        raise ValueError(
            f"{config.file} has the model type {name!r}, but the known ones are {', '.join(MODELS)}"
        )
    return MODELS[name]
