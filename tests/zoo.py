"""Tiny models of transformers, timm and torchvision, by name, each with a batch. Nothing is downloaded.

    model, batch = zoo.build("causal/llama")
    model(**batch)["loss"].backward()

Sizes are made small. Other options keep their defaults, but for the few in `OVERRIDES`.
"""

import re

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VOCABULARY, LENGTH, WIDTH = 128, 12, 32
FIRST_WORD, FIRST_SPECIAL = 10, 64  # the ids of ordinary text lie between these
MOST_WEIGHTS = 30_000_000

# The first pattern that matches the whole name of a config's integer gives its value.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab|codebook_size": VOCABULARY,
    r"vocab_offset": VOCABULARY,
    r"(.*_)?(key_value_heads|kv_heads)|num_query_groups": 2,
    r"(.*_)?heads?": 2,
    r"qk_head_dim": 32,
    r"rotary_dim": 8,
    r"(mamba_)?n_groups|mamba_n_groups|o_groups": 1,
    r"(.*_)?(head_dim|head_size|d_head|headdim)|d_kv|dim_head|kv_channels": 16,
    r".*_rank|hc_lowrank|.*state_size|mamba_d_state": 8,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim).*|dff|d_ff|dim_ff|d_inner|feed_forward_size": 48,
    r"hidden_dim|mlp_dim": 48,
    r".*hidden_size.*|.*(emb|embed|embedding)_(dim|size)|d_model|n_embd|dim|lru_width|d_latents": WIDTH,
    r"word_embed_proj_dim|prediction_head_size|intra_bottleneck_size|.*(output|out|in)_dim": WIDTH,
    r"(.*_)?(experts_per_tok|experts_per_token)|moe_k|moe_topk|topk_group|n_group|num_expert_group": 2,
    r"(.*_)?num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r"sliding_window(_size)?|attention_window(_size)?|local_attention|(.*_)?chunk_size": 8,
    r"num_latents|prompt_length|index_topk": 8,
    r"max_(.*_)?position_embeddings|n_positions|max_seq_len": 128,
}
DEPTH = r"(.*_)?layers?|depth|num_blocks|num_self_attends_per_block|num_layers_per_stack"
TOKEN = r".*token_(id|index)"
ROPE = {"rope_type": "default", "rope_theta": 10000.0}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


# Sizes that depend on each other in ways that the patterns do not know, and options that have no default.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 32},
    "blt": {"num_hidden_layers": 2},
    "blt_global_transformer": {"hidden_size": 64, "head_dim": 32},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**ROPE, "mrope_section": [4, 2, 2]}}},
    "cpmant": {"init_std": 0.1},  # at its default of 1, eager's own rounding passes any fair tolerance
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "dots3_note_text": {
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 4,
        **layers("indexed_attention", "indexed_attention"),
    },
    "git_vision_model": {"image_size": 16},
    "hrm_text": {"num_hidden_layers": 16},
    "kolibri1_1": {
        **layers("sliding_attention", "indexed_attention"),
        "index_layers": [1],
        "kv_source_layers": [0, 1],
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {**layers("linear_attention", "full_attention"), "mamba_d_head": 32},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {**layers("conv", "full_attention"), "num_dense_layers": 1},
    "longt5": {"decoder_start_token_id": 0},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"max_position_embeddings": LENGTH},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (16, 16), "axial_pos_shape": (3, 4)},
    "switch_transformers": {"decoder_start_token_id": 0},
    "t5": {"decoder_start_token_id": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"hybrid_layer_ids": [1], "mamba_headdim": 32, "attention_hidden_size": 64},
}


def _shrink(config):
    """Keeps one layer of each kind, and at least two."""
    depth = getattr(config, "num_hidden_layers", None)
    values = dict(vars(config))
    by_layer = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    kinds = list(zip(*by_layer.values()))
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept * 2 if len(kept) == 1 else kept
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif key in by_layer:
            vars(config)[key] = [_smaller(key, value[i], 2) for i in kept]
        else:
            vars(config)[key] = _smaller(key, value, len(kept) or 2)
    vars(config).update(OVERRIDES.get(config.model_type, {}))
    return config


def _smaller(key, value, depth):
    if isinstance(value, list | tuple) and re.fullmatch(TOKEN, key):
        return [_smaller(key, x, depth) for x in value]
    if type(value) is not int:
        return value
    if re.fullmatch(TOKEN, key):
        return value if value < FIRST_WORD else FIRST_SPECIAL + value % (VOCABULARY - FIRST_SPECIAL)
    if re.fullmatch(DEPTH, key):
        return min(value, depth)
    return next((min(value, size) for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)


def _default_config(architecture):
    if architecture == "encoder-decoder":
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.BertConfig(), transformers.BertConfig(), decoder_start_token_id=1, pad_token_id=0
        )
    if architecture == "dbrx":
        config = transformers.DbrxConfig()
        config.attn_config.rope_theta, config.attn_config.clip_qkv = 10000.0, 8.0
        return config
    if architecture == "gemma3n":  # its vision tower cannot be made small, and text does not reach it
        return transformers.Gemma3nConfig(vision_config={"architecture": "test_resnet"})
    return transformers.AutoConfig.for_model(architecture)


def _language_model(task, architecture):
    kind = getattr(transformers, TASKS[task][architecture])
    config = _shrink(_default_config(architecture))
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    if (task, architecture) == ("causal", "reformer"):
        config.is_decoder = True
    with torch.device("meta"):
        weights = sum(x.numel() for x in kind(config).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{architecture} still has {weights} weights")
    return kind(config)


def text_batch(lengths=(LENGTH, LENGTH - 3)):
    """Rows of text, padded on the right."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(FIRST_WORD, FIRST_SPECIAL, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


# One member of each family.
TIMM = """
beit_base_patch16_224 eca_botnext26ts_256 test_byobnet cait_xxs24_224 coat_lite_tiny convit_tiny
convmixer_768_32 test_convnext cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_s cspnext_tiny davit_tiny
deepseek_vit_412m deit_tiny_distilled_patch16_224 densenet121 dla46_c dpn48b edgenext_xx_small
efficientformer_l1 efficientformerv2_s0 test_efficientnet efficientvim_m1 efficientvit_b0 efficientvit_m0
emo_1m eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m
ghostnet_050 hardcorenas_a hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny hrnet_w18_small iformer_t
inception_next_atto inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small levit_128s lowformer_b0
test_mambaout test_maxvit poolformer_s12 mixer_s32_224 mobilenetv3_small_050 mobilenetv5_base mobilevit_xxs
mvitv2_tiny naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small test_nfnet pit_ti_224
pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnetx_002 repghostnet_050 repvit_m0_9 res2net50_48w_2s
resnest14d test_resnet resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18
starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224
tiny_vit_5m_224 tinynext_t tnt_s_patch16_224 tresnet_m twins_svt_small vgg11 visformer_tiny test_vit
vit_tiny_r_s16_p8_224 test_vit_relpos samvit_base_patch16_224 vitamin_small_224 volo_d1_224
ese_vovnet19b_slim_dw legacy_xception xception41 xcit_nano_12_p16_224
"""
TORCHVISION = """
alexnet convnext_tiny deeplabv3_mobilenet_v3_large densenet121 efficientnet_b0 fcn_resnet50 googlenet
inception_v3 lraspp_mobilenet_v3_large maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf
resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32
"""
SIDE, CLASSES = 64, 3
NARROW = {"embed_dim": 48, "depth": 2, "num_heads": 2}
TIMM_OPTIONS = {
    "beit_base_patch16_224": NARROW,
    "deepseek_vit_412m": {**NARROW, "img_size": 84},
    "gemma4_vit_167m": {"depth": 1},
    "mobilenetv5_base": {"channel_multiplier": 0.25},
    "naflexvit_base_patch16_gap": NARROW,
    "qwen3_vit_88m": NARROW,
    "samvit_base_patch16_224": {**NARROW, "global_attn_indexes": [1]},
    "vgg11": {"mlp_ratio": 0.01},
}
TORCHVISION_OPTIONS = {
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None},
    "fcn_resnet50": {"weights_backbone": None},
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False, "aux_logits": False},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
    "maxvit_t": {"input_size": (224, 224)},
    "vit_b_32": {"image_size": SIDE},
}
# These need every one of their like blocks.
WHOLE = (
    "deeplabv3_mobilenet_v3_large",
    "edgenext_xx_small",
    "efficientvit_m0",
    "ese_vovnet19b_slim_dw",
    "hgnetv2_b0",
)
# For networks that take no smaller images, and have no option that says so.
SIDES = {
    "inception_resnet_v2": 107,
    "inception_v3": 107,
    "inception_v4": 107,
    "maxvit_t": 224,
    "crossvit_tiny_240": 240,
    "efficientformer_l1": 224,
}


class Classifier(nn.Module):
    """Adds up the losses of a network's heads."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, labels):
        scores = self.network(images)
        heads = (
            scores.values() if isinstance(scores, dict) else scores if isinstance(scores, tuple) else [scores]
        )
        pooled = [x.flatten(2).mean(2) if x.ndim > 3 else x for x in heads if getattr(x, "ndim", 0) in (2, 4)]
        return {"loss": sum(F.cross_entropy(x, labels) for x in pooled)}


def _drop_repeats(network):
    """Keeps two of each run of like blocks."""
    for parent in network.modules():
        if isinstance(parent, nn.Sequential | nn.ModuleList) and len(parent) > 2:
            shapes = [(type(x), [p.shape for p in x.parameters()]) for x in parent]
            for i in reversed(range(2, len(parent))):
                if shapes[i][1] and shapes[i] == shapes[i - 1] == shapes[i - 2]:
                    del parent[i]
    return network


def _timm_model(name):
    defaults = timm.get_pretrained_cfg(name)
    options = {"img_size": SIDE} if defaults.fixed_input_size and name not in SIDES else {}
    options |= TIMM_OPTIONS.get(name, {})
    return timm.create_model(name, num_classes=CLASSES, **options), options.get(
        "img_size", SIDES.get(name, SIDE)
    )


def _torchvision_model(name):
    options = {"num_classes": CLASSES, **TORCHVISION_OPTIONS.get(name, {})}
    return torchvision.models.get_model(name, **options), options.get("image_size", SIDES.get(name, SIDE))


# Eager PyTorch does not train these on a batch of text, or not at a tiny size.
UNTRAINABLE = {
    "causal/gemma4_assistant": "a drafter that needs another model's keys and values",
    "causal/gemma4_unified_assistant": "a drafter that needs another model's keys and values",
    "causal/musicgen": "has no loss for text",
    "causal/musicgen_melody": "has no loss for text",
    "causal/xlstm": "overwrites a tensor that its backward pass needs",
    "seq2seq/vibevoice_asr": "its audio towers have 686 million weights",
    "seq2seq/voxtral_realtime": "needs audio",
}


def names(*groups):
    """All names, or those of some groups: causal, masked, seq2seq, timm and torchvision."""
    members = {**TASKS, "timm": TIMM.split(), "torchvision": TORCHVISION.split()}
    every = [f"{group}/{member}" for group in groups or members for member in members[group]]
    return [name for name in every if name not in UNTRAINABLE]


def build(name):
    """A model in training mode, and the keywords to call it with. Its result has a `loss`."""
    group, member = name.split("/")
    torch.manual_seed(0)
    if group in TASKS:
        images = {"pixel_values": torch.randn(2, 3, 16, 16)} if member == "git" else {}
        return _language_model(group, member).train(), text_batch() | images
    network, side = (_timm_model if group == "timm" else _torchvision_model)(member)
    network = network if member in WHOLE else _drop_repeats(network)
    batch = {"images": torch.randn(2, 3, side, side), "labels": torch.randint(CLASSES, (2,))}
    return Classifier(network).train(), batch
