"""The types that the tests' sweep patches and finds right. `patch` itself goes by its probes, and takes others too."""

_SWEPT = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bitnet cohere cohere2 cohere2_moe
cohere_compass cohere_compass_text cosmos3_edge cosmos3_omni cwm dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
diffllama doge dots1 emu3 ernie4_5 ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo
flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4
glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa glm_ocr glmga got_ocr2 gpt_neox gpt_neox_japanese gpt_oss
granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense
hunyuan_v1_moe hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna lara_mini
lfm2 lfm2_moe lfm3 llama llama4 llama4_text longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe minicpmv4_7 minimax
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral mllama modernbert-decoder moshi
moss_transcribe_diarize nanochat nemotron olmo olmo2 olmo3 olmo_hybrid olmoe paddleocr_vl param2moe persimmon phi phi3
phi4_multimodal qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text
qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_exp_text qwen4_moe
qwen4_moe_text qwen4_text recurrent_gemma sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2
vaultgemma youtu zamba2 zaya
"""
MODEL_TYPES = tuple(_SWEPT.split())
