"""The expected result for each model type. As a script, it writes the table of docs/models.md.

"served" types run on the engine, and "unbuilt" ones cannot be made tiny by shrinking their default config. Any other
key is a part of the reason for running through `model.generate`.
"""

import re
from pathlib import Path

_TYPES = {
    "served": "gemma3n_text gemma4 gemma4_text lara_mini "
    "falcon_h1 lfm3 nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next zamba2 "
    "afmoe apertus apertus1p5_text arcee aria_text axk1 beam bitnet codegen cohere cohere2 cohere2_moe cwm "
    "deepseek_v2 deepseek_v3 diffllama emu3 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo "
    "flint fuyu gemma gemma2 gemma3 gemma3_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe "
    "glm4_moe_lite got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe "
    "granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 "
    "iquestcoder jais2 jetmoe kolibri1 laguna lfm2 llama longcat_flash mellum mimo_v2_flash minicpm3 "
    "minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder "
    "moss_transcribe_diarize nanochat nemotron olmo olmo2 olmo3 olmoe param2moe persimmon phi phi3 "
    "phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open "
    "stablelm starcoder2 vaultgemma youtu",
    "unbuilt": "bailing_hybrid bamba blt cohere_compass_text dbrx dots1 dots3_note dots3_note_text gemma3n "
    "gemma4_assistant gemma4_unified_assistant granitemoehybrid inkling2_loop_text inkling2_text jamba "
    "kimi_linear kolibri1_1 lfm2_moe mamba2 musicgen musicgen_melody qwen4_exp qwen4_exp_text reformer "
    "dory xlstm xmod zaya",
    "its masks do not": "moshi",
    "its attention takes indices": "axk2 deepseek_v32 glm_moe_dsa hy_v4 qwen4 qwen4_moe qwen4_moe_text qwen4_text",
    "position from position_ids": "bart blenderbot blenderbot-small camembert data2vec-text marian "
    "mbart pegasus plbart roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl",
    "asks its cache for get_seq_length": "bert bert-generation biogpt ctrl electra ernie falcon opt roc_bert whisper",
    "no attention that goes through": "big_bird bloom cpmant falcon_mamba git gpt_neo gpt_neox_japanese mamba "
    "megatron-bert mpt mvp openai-gpt prophetnet rembert roformer rwkv trocr xglm "
    "xlm xlnet",
    "fails a trial run": "deepseek_v4 minimax",
    "neither causal nor a causal sliding window": "bigbird_pegasus doge llama4 llama4_text",
    "asks its cache for layers": "mllama",
    "meet outside attention": "recurrent_gemma",
    "cannot go on from a state": "zamba",
    "asks its cache for is_initialized": "hrm_text",
    "its attention takes position_bias": "inkling_text",
}
CAUSAL_VERDICTS = {name: verdict for verdict, names in _TYPES.items() for name in names.split()}

_IMAGE_TYPES = {
    "served": "aria aya_vision cohere2_vision cosmos3_edge cosmos3_omni deepseek_ocr2 deepseek_vl exaone4_5 "
    "gemma3 gemma4 glm46v glm4v glm4v_moe glm_ocr glmga got_ocr2 granite_docling hunyuan_vl "
    "hyperclovax_vision_v2 idefics2 idefics3 internvl janus kimi_k25 lfm2_vl lfm3_vl lighton_ocr "
    "llava llava_next llava_next_video llava_onevision llava_onevision1_5 minicpm_ocr minicpmv4_6 "
    "minicpmv4_7 mistral3 paddleocr_vl qianfan_ocr qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl "
    "qwen3_vl_moe smolvlm step3p7 video_llama_3 vipllava",
    "unbuilt": "apertus1p5 blip-2 chameleon cohere_compass deepseek_vl_hybrid diffusion_gemma dots3_note emu3 "
    "evolla fast_vlm florence2 fuyu gemma3n glm5_next inkling_mm_model instructblip instructblipvideo "
    "kosmos-2 kosmos-2.5 minimax_m3_vl mistral4 mistral_large4 molmo2 molmo3 nemotron_h_omni ovis2 "
    "perception_lm pi0 pi05 pix2struct pp_chart2table pp_formulanet shieldgemma2 t5gemma2 udop "
    "vision-encoder-decoder",
    "fails a trial run": "blip idefics inkling2 inkling2_loop",
    "no attention that goes through": "git",
    "also takes": "ernie4_5_vl_moe granite4_vision",
    "neither causal nor bidirectional": "gemma4_unified",
    "its attention takes indices": "hy_v4_vl qwen4 qwen4_exp qwen4_moe",
    "neither causal nor a causal": "llama4 paligemma",
    "beyond a lookup": "muse_glimmer muse_spark",
    "changes more of a prompt": "ovis2_5",
    "other positions": "qwen2_5_omni_thinker qwen3_omni_moe_thinker",
    "asks its cache for layers": "mllama unlimited_ocr",
    "and not pixel_values": "video_llava",
}
IMAGE_VERDICTS = {name: verdict for verdict, names in _IMAGE_TYPES.items() for name in names.split()}

PATCH_REFUSED = ["codegen", "gptj", "roformer", "ergo", "phimoe"]
# How many model types work, and out of how many.
PATCH_CAUSAL, PATCH_IMAGE, ROTARY_CAUSAL = (134, 139), (70, 106), (131, 138)
PATCH_FAMILIES = 24

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def page_with_table():
    routes = {"The engine": [], "`model.generate`": [], "Not in the sweep, which cannot build it tiny": []}
    for name, verdict in sorted(IMAGE_VERDICTS.items()):
        list(routes.values())[{"served": 0, "unbuilt": 2}.get(verdict, 1)].append(f"`{name}`")
    rows = "".join(f"| {route} | {len(names)} | {', '.join(names)} |\n" for route, names in routes.items())
    table = f"| Route | Count | `model_type` |\n|---|--:|---|\n{rows}"
    return re.sub(r"(?s)(?<=<!-- table: models -->\n).*?(?=<!-- end -->)", table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
