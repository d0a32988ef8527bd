"""The engine as a stage of a Ray Data pipeline."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

try:
    import pyarrow as pa
    import ray
    from ray.data import Dataset
    from ray.data.block import BlockAccessor
except ModuleNotFoundError as error:
    raise ImportError(f"{__name__} needs {error.name}: install prelayer with its [ray] extra") from error

from blake3 import blake3

from prelayer._checks import bounded, show
from prelayer._text import describe, shortened
from prelayer.batch.distributed.ledger import Ledger, beside_driver
from prelayer.batch.distributed.placement import BATCH_SIZE, checked_device, place
from prelayer.batch.distributed.worker import Recipe, Worker
from prelayer.batch.table import free_name, request_of
from prelayer.batch.table_output import ANSWER_COLUMNS
from prelayer.engine import LLM, Answer
from prelayer.engine.request.parser import RequestParser
from prelayer.engine.request.schema import Request
from prelayer.engine.request.seeds import Seeds

__all__ = ["generate"]

_ToRequest = Callable[[dict[str, Any]], Mapping[str, object]]
_SCHEMA = pa.schema(ANSWER_COLUMNS)
_FIELDS = {*Request.model_fields, "image"} - {"metadata"}
_OPTIONS = inspect.signature(LLM).parameters.keys() - {"model", "processor"}


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    *,
    request: _ToRequest | None = None,
    workers: int = 1,
    **llm_options: Any,
) -> Dataset:
    """The rows of `dataset`, in any order, each with the columns of its answer. Like any Dataset, it is lazy.

    A column that has the name of one of those gets the prefix `input_`. A bad request is a row with an `error`.

    Args:
        model: A hub id, or a folder that every node has.
        request: Makes a row into a request, in a worker. By default, columns named as a request's fields are those.
        workers: The number of engines. Each has a GPU, if the cluster has any.
        llm_options: The keywords of `LLM`.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be a ray.data.Dataset, got {show(dataset)}")
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a hub id or a folder, which each worker loads, got {show(model)}")
    if request is not None and not callable(request):
        raise TypeError(f"request must be a function from a row to a request, got {show(request)}")
    if unknown := sorted(llm_options.keys() - _OPTIONS):
        raise TypeError(f"{unknown[0]} is no keyword of LLM, which has {', '.join(sorted(_OPTIONS))}")
    workers, device = bounded("workers", workers, 1), checked_device(llm_options.get("device"))
    parser = RequestParser(llm_options.get("defaults"), llm_options.get("prompt_adapters"))
    Seeds(llm_options.get("seed"))
    if not ray.is_initialized():
        ray.init()
    placement = place("workers", workers, device)
    recipe = Recipe.of(placement, model, **llm_options)
    return placement.map(dataset, Generate, BATCH_SIZE, recipe, beside_driver(Ledger), parser, request or _from_columns)


class Generate:
    """Ray names the stage after this class."""

    def __init__(self, recipe: Recipe, ledger: Any, parser: RequestParser, to_request: _ToRequest) -> None:
        self._parser, self._to_request, self._seed = parser, to_request, recipe.options.get("seed")
        self._worker = Worker(recipe, ledger)

    def __call__(self, table: Any) -> Any:
        name, requests, answers = _digest(table), {}, {}
        for index, row in enumerate(BlockAccessor.for_block(table).iter_rows(public_row_format=True)):
            try:
                requests[name, index] = self._request(dict(row))
            except Exception as error:  # the caller's function may raise anything
                kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
                answers[name, index] = Answer(index, error=kind + describe(error))
        for finished in self._worker.answer(requests):
            answers |= finished
        added = pa.Table.from_pylist([_columns(answers[key]) for key in sorted(answers)], _SCHEMA)
        table = table.rename_columns([free_name(old, table.column_names, ANSWER_COLUMNS) for old in table.column_names])
        for field, column in zip(_SCHEMA, added.columns, strict=True):
            table = table.append_column(field, column)
        return table

    def _request(self, row: dict[str, Any]) -> Request:
        request = self._parser.parse(self._to_request(row))
        request.seed = Seeds(self._seed).of(request)  # anew, or it would depend on what this worker has seen
        return request


def _from_columns(row: dict[str, Any]) -> Mapping[str, object]:
    return request_of({name: value for name, value in row.items() if name in _FIELDS}, None)


def _digest(table: Any) -> bytes:
    """A retried task gets the same block."""
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return blake3(sink.getvalue().to_pybytes()).digest(12)


def _columns(answer: Answer) -> dict[str, object]:
    if answer.error is not None:  # Arrow holds no halves of surrogate pairs
        return {"error": shortened(answer.error, 2000).encode(errors="backslashreplace").decode()}
    return vars(answer) | {"choices": [*map(dataclasses.asdict, answer.choices)] if len(answer.choices) > 1 else None}
