"""Trains a soft prompt with PEFT, saves it, and serves it in one batch with the plain model.

The soft prompt teaches the model to answer a country with its capital. Needs peft and prelayer[generate].
"""

import argparse
import tempfile

import peft
import torch
from prelayer import PromptAdapterRequest
from prelayer.integrations.serving import Request, generate
from transformers import AutoModelForCausalLM, AutoTokenizer

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Spain": "Madrid",
}
UNSEEN = ["Italy", "Germany"]


def train(model, tokenizer, folder: str, steps: int) -> None:
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=6,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="Countries and their capital cities.\n",
        tokenizer_name_or_path=tokenizer.name_or_path,
    )
    tuned = peft.get_peft_model(model, config)
    texts = [f"{country}: {capital}{tokenizer.eos_token}" for country, capital in CAPITALS.items()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(model.device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, country in zip(labels, CAPITALS, strict=True):  # only the answer is learnt
        row[: len(tokenizer(f"{country}:")["input_ids"])] = -100

    optimizer = torch.optim.Adam(tuned.prompt_encoder.parameters(), lr=0.03)
    for step in range(steps):
        loss = tuned(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (0, steps - 1):
            print(f"step {step + 1}: loss {loss.item():.2f}")
    tuned.save_pretrained(folder)


def serve(model, tokenizer, folder: str) -> None:
    """From here on, PEFT is not needed. `prelayer generate` takes the same folder as a request's "adapter"."""
    adapter = PromptAdapterRequest.from_path(folder, prompt_adapter_id=1)
    asked = [(country, choice) for country in UNSEEN for choice in (None, adapter)]
    requests = [Request(tokenizer(f"{country}:")["input_ids"], adapter=choice) for country, choice in asked]
    results = generate(model, requests, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id, compile=False)
    for (country, choice), result in zip(asked, results, strict=True):
        answer = result.error or tokenizer.decode(result.token_ids, skip_special_tokens=True)
        print(f"{'tuned' if choice else 'plain'} {country}: {answer.strip()!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--out", help="the folder in which to keep the adapter")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        train(model, tokenizer, args.out or scratch, args.steps)
        serve(model, tokenizer, args.out or scratch)


if __name__ == "__main__":
    main()
