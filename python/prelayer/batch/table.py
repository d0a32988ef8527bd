"""The rows of a parquet file as requests. Columns that are no request's fields pass through."""

import base64
import contextlib
import json
import math
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from prelayer._checks import show
from prelayer._files import checked_status, without_point
from prelayer._text import note
from prelayer.batch.answers import RECORD_FIELDS
from prelayer.batch.source import MAX_REQUESTS, Entry, Source, question, version_of
from prelayer.engine.request.schema import CONSTRAINTS, PROMPTS, Request

BATCH_ROWS = 16  # a row may hold megabytes

_IMAGES = ("image", "images")
_BATCH_LINE = ("custom_id", "method", "url", "body")
# People store these as JSON text, since their shape varies from row to row.
_NESTED = (*CONSTRAINTS, "messages", "tools", "logit_bias", "mm_processor_kwargs", "chat_template_kwargs", "body")


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as parquet: {error}") from None


def open_table(file: IO[bytes]) -> Any:
    """pyarrow would otherwise hold a row group's columns whole."""
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def batches(table: Any, names: list[str] | None = None) -> Iterator[Any]:
    yield from table.iter_batches(BATCH_ROWS, columns=names, use_threads=False)


class Table(Source):
    """`passed` is the schema of the columns that pass through. Entries have them only `with_columns`."""

    unit = "row"

    def __init__(self, path: Path, prompt: str | None, *, with_columns: bool) -> None:
        self.path, self.folder, self._prompt, self._with_columns = path, path.parent, prompt, with_columns
        checked_status(path)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(path.open("rb"))
            self._version = version_of(self._file)
            with reading(path):
                self._table = open_table(self._file)
            self.count, schema = self._table.metadata.num_rows, self._table.schema_arrow
            self._fields = self._fields_among(schema.names)
            stack.pop_all()
        self._others = [name for name in schema.names if name not in self._fields]
        self.passed = pa.schema(schema.field(name).with_name(free_name(name, schema.names)) for name in self._others)
        if self._others:
            note(f"These columns of {self.name} pass through: {', '.join(self.passed.names)}")

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def entries(self) -> Iterator[Entry]:
        number = 0
        for batch in self._batches(self._fields + self._others * self._with_columns):
            with reading(self.path):
                rows = batch.select(self._fields).to_pylist(maps_as_pydicts="strict")
                others = {
                    new: _as_json(_timeless(batch.column(old)).to_pylist())
                    for old, new in zip(self._others, self.passed.names, strict=True)
                    if self._with_columns
                }
            for index, row in enumerate(rows):
                number, columns = number + 1, {name: values[index] for name, values in others.items()}
                try:
                    yield Entry(number, request_of(row, self._prompt), None, columns)
                except ValueError as error:
                    yield Entry(number, row, str(error), columns)

    def passed_batches(self) -> Iterator[list[Any]]:
        """The arrays of `passed`, for a few rows at a time."""
        return (batch.select(self._others).columns for batch in self._batches(self._others))

    def _batches(self, names: list[str]) -> Iterator[Any]:
        with reading(self.path):
            for batch in batches(self._table, names):
                if version_of(self._file) != self._version:
                    break
                yield batch
        if version_of(self._file) != self._version:
            raise OSError(f"{self.path} changed while the job was reading it")

    def _fields_among(self, names: list[str]) -> list[str]:
        if not self.count:
            raise ValueError(f"{self.path} holds no requests")
        if self.count > MAX_REQUESTS:
            raise ValueError(f"{self.path} has {self.count} rows, more than the limit of {MAX_REQUESTS}")
        if len(set(names)) < len(names):
            raise ValueError(f"{self.path} has two columns of one name: {show(names)}")
        known = {*Request.model_fields, *_IMAGES} - {"metadata"}  # which keeps its type by passing through
        if self._prompt is not None:
            if not set(names) & set(_IMAGES):
                raise ValueError(f"--prompt asks about a column image or images, but {self.path} has {show(names)}")
            known -= set(PROMPTS)
        elif {"custom_id", "body"} <= set(names):
            known = set(_BATCH_LINE)
        elif not set(names) & set(PROMPTS):
            raise ValueError(
                f"{self.path} needs one of the columns {', '.join(PROMPTS)}, or else --prompt; it has {show(names)}"
            )
        return [name for name in names if name in known]


def request_of(row: dict[str, object], asked: str | None) -> dict[str, object]:
    """`row` has only columns that are fields or images. `asked` is the question for all rows. Raises ValueError."""
    fields = {name: _field(name, value) for name, value in row.items() if value is not None}
    if not row.keys() & _IMAGES:
        return fields
    given = [fields.pop(name) for name in _IMAGES if name in fields]
    images = [image for value in given for image in (value if isinstance(value, list) else [value])]
    if asked is not None and not images:
        raise ValueError("it has no image")
    if (prompt := fields.pop("prompt", asked)) is None:
        return fields | {"images": images}
    if "messages" in fields:
        raise ValueError("give prompt or messages, not both")
    return fields | {"messages": question(images, prompt)}


def free_name(name: str, names: list[str], taken: Container[str] = RECORD_FIELDS) -> str:
    """A name that an answer's own fields do not have."""
    new = name
    while new in taken or (new != name and new in names):
        new = f"input_{new}"
    return new


def _field(name: str, value: object) -> object:
    if name not in _NESTED or not isinstance(value, str):
        return without_point(value) if name == "id" else _without_nulls(value)
    try:
        return json.loads(value)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{name} is text, but not valid JSON: {error}") from None


def _without_nulls(value: object) -> object:
    """A struct has the keys of all rows."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _timeless(array: Any) -> Any:
    """Python's own times have no nanoseconds."""
    return array.cast(pa.string()) if pa.types.is_temporal(array.type) else array


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | None) else str(value)
