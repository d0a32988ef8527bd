"""Small tokenizers of the two real kinds, and a random model for each."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["tea", "or", "coffee", "true", "false", "null", "red", "12", '":', '",', '{"']
SPECIAL = ["<pad>", "<end>", "<turn>", "<text>", "</text>"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}{% endfor %}{{ '<turn>' if add_generation_prompt }}"
)


def _finished(backend):
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def byte_level():
    words = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS, *(f"Ġ{word}" for word in WORDS)]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _finished(backend)


def sentencepiece():
    """As Llama 2's: a text's first space is dropped, and unknown characters go by bytes."""
    words = [*SPECIAL, *(f"<0x{i:02X}>" for i in range(256)), "▁", *WORDS, *(f"▁{word}" for word in WORDS)]
    backend = Tokenizer(
        models.BPE({word: i for i, word in enumerate(words)}, [], byte_fallback=True, ignore_merges=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return _finished(backend)


def model_for(tokenizer, device="cpu", length=4096, **generation):
    """As in real models, the head has more rows than the tokenizer has tokens."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) + 9, **sizes, initializer_range=0.3, max_position_embeddings=length
    )
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    model.generation_config = transformers.GenerationConfig(**{"eos_token_id": 1, "pad_token_id": 0, **generation})
    return model


def saying(tokenizer, prompt_len, names):
    """A model that writes these tokens after any prompt of that length, and then the last for ever."""
    model, ids = model_for(tokenizer), torch.tensor(tokenizer.convert_tokens_to_ids(names))

    def steer(module, args, kwargs, output):
        if kwargs.get("position_ids") is not None and "logits_to_keep" in kwargs and model.is_steered:
            index = kwargs["position_ids"][0, kwargs["logits_to_keep"]] + 1 - prompt_len
            output.logits[0, range(len(index)), ids[index.clamp(0, len(ids) - 1)]] += 100

    model.is_steered = False
    model.register_forward_hook(steer, with_kwargs=True)
    return model
