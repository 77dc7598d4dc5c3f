"""Documents from Parquet files, and from the Arrow and Feather files that pyarrow also reads."""

from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet

from stoker.conversations import HoldsConversationsError, are_conversation_fields
from stoker.errors import InputError

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def read_texts(path: str, column: str) -> Iterator[str | None]:
    """Each row's text, or None where it is null, in the memory of a few hundred rows."""
    try:
        file = pyarrow.parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )
        _require_text(file.schema_arrow, column, path)
        for batch in file.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
            yield from _texts_of(batch.column(0))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}; copy it again") from error


def read_arrow_texts(path: str, column: str) -> Iterator[str | None]:
    """The same for Arrow's stream and file formats and Feather, in the memory of one batch."""
    try:
        for batch in _arrow_batches(path):
            _require_text(batch.schema, column, path)
            texts = batch.column(column)
            texts.validate()
            for first in range(0, len(texts), _BATCH_ROWS):
                yield from _texts_of(texts.slice(first, _BATCH_ROWS))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Arrow: {error}; copy it again") from error


def read_records(path: str, form: str) -> Iterator[dict[str, Any]]:
    """Each row with all its columns. `form` is parquet or arrow."""
    try:
        if form == "parquet":
            file = pyarrow.parquet.ParquetFile(
                path, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
            )
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = _arrow_batches(path)
        for batch in batches:
            batch.validate(full=True)
            for first in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(first, _BATCH_ROWS).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} cannot be read as {form.title()}: {error}; copy it again"
        ) from error


def _arrow_batches(path: str) -> Iterator[pyarrow.RecordBatch]:
    with pyarrow.OSFile(path) as file:
        start = file.read(6)
        file.seek(0)
        if start == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        elif start.startswith(b"FEA1"):
            yield from pyarrow.feather.read_table(file).to_batches()
        else:
            yield from pyarrow.ipc.open_stream(file)


def _texts_of(texts: pyarrow.Array) -> Iterator[str | None]:
    for text in texts.cast(pyarrow.large_string()).cast("large_binary").to_pylist():
        yield None if text is None else text.decode(errors="replace")


def _require_text(schema: pyarrow.Schema, column: str, path: str) -> None:
    texts = [field.name for field in schema if _holds_text(field.type)]
    if column not in texts:
        if column == "text" and are_conversation_fields(schema.names):
            raise HoldsConversationsError
        choices = f"choose one of {', '.join(texts)} with --column" if texts else "it has none"
        raise InputError(f'{path} has no column of text named "{column}"; {choices}')
    if schema.names.count(column) > 1:
        raise InputError(f'{path} has more than one column named "{column}"; keep one')


def _holds_text(kind: pyarrow.DataType) -> bool:
    if pyarrow.types.is_dictionary(kind):
        kind = kind.value_type
    return str(kind) in ("string", "large_string", "string_view")
