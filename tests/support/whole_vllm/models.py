"""Tiny random M-RoPE models on disk, with processors, and what PEFT makes of their soft prompts."""

import peft
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, VOCABULARY = 128, 261
MARKS = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
MARKS |= {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")}
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '" + IMAGE + "' }}{% endfor %};{% endfor %}"
)

_TEXT = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
_TEXT |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
_TEXT["rms_norm_eps"] = 1e-6  # the classes differ in their defaults
_ROPE = {"rope_type": "default", "rope_theta": 50.0}  # so low that every pair feels a wrong position
_TOWER = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": WIDTH}
_OWN = {  # the rope's fields, the tower's, and the prefixes of the processor's class and the video processor's
    "qwen2_5_vl": (
        {"mrope_section": [4, 6, 6]},
        {"patch_size": 14, "fullatt_block_indexes": [0]},
        ("Qwen2_5_VL", "Qwen2VL"),
    ),
    "qwen3_vl": (
        {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
        {"patch_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        ("Qwen3VL", "Qwen3VL"),
    ),
}


def save_model(model_type, folder):
    """A token is a byte."""
    rope, tower, (family, video_family) = _OWN[model_type]
    vocabulary = {token: i for i, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": list(MARKS.values())})
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config={**_TEXT, "rope_parameters": _ROPE | rope},
        vision_config={**_TOWER, **tower, "initializer_range": 0.2},
        tie_word_embeddings=False,
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()},
    )
    torch.manual_seed(1)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    pixels = {"patch_size": tower["patch_size"], "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels["size"] = {"shortest_edge": 32**2, "longest_edge": 256**2}
    getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=getattr(transformers, f"{video_family}VideoProcessor")(**pixels),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def random_rows(count, seed=0, width=WIDTH):
    return 0.2 * torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


class Peft:
    """PEFT on the language model of the tiny Qwen2.5-VL, which for text is a Qwen2. "base" has no adapter."""

    def __init__(self, folder, adapters):
        whole = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        base = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_TEXT, rope_parameters=_ROPE)).eval()
        base.model.load_state_dict(whole.model.language_model.state_dict())
        base.lm_head = whole.lm_head
        self.tokenizer, self.models = transformers.AutoTokenizer.from_pretrained(folder), {"base": base}
        for seed, (name, (path, count)) in enumerate(adapters.items()):
            config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=count)
            self.models[name] = model = peft.get_peft_model(base, config).eval()
            model.prompt_encoder["default"].embedding.weight.data = random_rows(count, seed)
            model.save_pretrained(path)

    @torch.no_grad()
    def logprobs(self, name, ids):
        """[len(ids), vocabulary]: of what follows each token."""
        return self.models[name](input_ids=torch.tensor([ids])).logits[0, -len(ids) :].log_softmax(-1)

    def greedy(self, name, text, count):
        ids = self.tokenizer.encode(text)
        for _ in range(count):
            ids.append(int(self.logprobs(name, ids)[-1].argmax()))
        return ids[-count:]
