"""Constrained output, against the jsonschema package and Python's regular expressions."""

import json
import random
import re

import jsonschema
import pydantic
import pytest
import tokenizers
from prelayer.engine import LLM
from support.chats import own_completion
from support.small_tokenizers import byte_level, model_for, sentencepiece

LEAVES = [
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
    {"type": ["boolean", "null"]},
    {"enum": ["red", 'a "b"', "é", 3, None]},
    {"const": {"k": [1]}},
    {"$ref": "#/$defs/pair"},
    {},
]
PAIR = {"type": "array", "prefixItems": [{"type": "boolean"}, {"enum": [1, 2]}], "items": False, "minItems": 2}


def random_schema(rng, depth=2):
    kind = rng.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    parts = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if kind == "object":
        properties = dict(zip(["a", "naïve", "c d"], parts, strict=False))
        required = rng.sample(list(properties), rng.randint(0, len(parts)))
        return {
            "type": kind,
            "properties": properties,
            "required": required,
            "additionalProperties": rng.random() < 0.2,
        }
    return {"anyOf": parts} if kind == "anyOf" else {"type": kind, "items": parts[0], "minItems": 1, "maxItems": 3}


def as_openai(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}}


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_random_model_s_answers_validate_or_say_length(device, make):
    """500 answers for each tokenizer, in batches with free ones."""
    model, rng = model_for(tokenizer := make(), device), random.Random(make.__name__)
    schemas = [random_schema(rng) | {"$defs": {"pair": PAIR}} for _ in range(100)] * 5
    requests = [
        {"messages": [{"role": "user", "content": str(i)}], "temperature": i % 3, "seed": i}
        | (as_openai(schema) if i % 2 else {"structured_outputs": {"json": json.dumps(schema)}})
        for i, schema in enumerate(schemas)
    ]
    expected = own_completion(model, tokenizer, "tea", 60)
    with LLM(model, tokenizer, max_new_tokens=60) as llm:
        free, *answers = llm.generate([{"prompt": "tea"}, *requests])
    assert (free.token_ids, {answer.error for answer in answers}) == (expected, {None})
    whole = [pair for pair in zip(answers, schemas, strict=True) if pair[0].finish_reason != "length"]
    for answer, schema in whole:
        jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
    assert len(whole) > 300


class Receipt(pydantic.BaseModel, extra="forbid"):
    paid: bool
    tags: tuple[bool, bool]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_regex_a_choice_any_object_and_a_class(make):
    """With a model that would write nothing but spaces, and whose config bans what the grammars need."""
    model = model_for(tokenizer := make(), no_repeat_ngram_size=1)
    space = tokenizer.convert_tokens_to_ids("Ġ" if make is byte_level else "▁")
    choices, regex = ["tea", "tea or", " x", 'é"\\\n'], r" ?[a-c]{3}(é|[0-9]{2})"
    fields = [
        {"structured_outputs": {"choice": choices}},
        {"guided_regex": regex},
        {"response_format": {"type": "json_object"}, "logit_bias": {tokenizer.encode("a}")[-1]: 30}},
        {"structured_outputs": {"json": Receipt}, "logit_bias": {space: 100}},
    ]
    with LLM(model, tokenizer, ignore_eos=True, defaults={"temperature": 4, "n": 40, "max_tokens": 80}, seed=0) as llm:
        chosen, matched, objects, receipts = llm.generate({"prompt": "a", **more} for more in fields)
    assert {choice.text for choice in chosen.choices} == set(choices)
    assert all(re.fullmatch(regex, choice.text) for choice in matched.choices)
    assert {type(json.loads(c.text)) for c in objects.choices if c.finish_reason == "stop"} == {dict}
    assert len({Receipt.model_validate_json(choice.text).paid for choice in receipts.choices}) == 2


def test_a_constraint_that_cannot_be_compiled_fails_its_request_by_name():
    bad = {
        "response_format cannot be compiled: .*uniqueItems": as_openai({"type": "array", "uniqueItems": True}),
        "response_format cannot be compiled: .*nowhere": as_openai({"$ref": "#/nowhere"}),
        "response_format cannot be compiled": as_openai({"$ref": "http://127.0.0.1:9/a.json"}),
        "response_format cannot be compiled: Unsat": as_openai({"type": "integer", "minimum": 2, "maximum": 1}),
        "response_format has type 'json_schema'": {"response_format": {"type": "json_schema"}},
        "structured_outputs cannot be compiled": {"structured_outputs": {"regex": "(a"}},
        "structured_outputs.json must be a JSON schema, got '{'": {"structured_outputs": {"json": "{"}},
        "structured_outputs.choice must have at least 1": {"structured_outputs": {"choice": []}},
        "exactly one of json": {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        "unknown field 'structured_outputs.grammar'": {"structured_outputs": {"grammar": "root ::= 'a'"}},
        "not both": {"structured_outputs": {"regex": "a"}, **as_openai({})},
    }
    with LLM(model_for(tokenizer := byte_level()), tokenizer, defaults=as_openai({"const": 7})) as llm:
        *failed, default, own = llm.generate(
            {"prompt": "a", **f} for f in [*bad.values(), {}, {"guided_choice": ["b"]}]
        )
    for words, answer in zip(bad, failed, strict=True):
        assert re.search(words, answer.error)
    assert (default.text, default.finish_reason, own.text) == ("7", "stop", "b")


def test_a_tokenizer_that_spells_its_space_as_t5_s_does():
    tokenizer = sentencepiece()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Metaspace()
    model = model_for(tokenizer)
    request = {
        "prompt": "or",
        "structured_outputs": {"choice": ["coffee", "red"]},
        "logit_bias": dict.fromkeys(range(5, 261), -100),
    }
    (answer,) = LLM(model, tokenizer).generate([request])
    assert (answer.error or answer.text) in ("coffee", "red")
