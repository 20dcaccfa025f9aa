"""Parquet, read a few rows at a time and only in the wanted columns."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from megatron.corpus import _lines
from megatron.corpus._records import Content, Reading, Record, no_such_key, texts_of
from megatron.corpus._streams import Stream
from megatron.errors import UsageError
from megatron.extras import needs_extra

_ROWS_AT_A_TIME = 256
_BUFFER_BYTES = 1 << 20  # without one, a whole row group is read at once


def is_parquet(stream: Stream) -> bool:
    return stream.head.startswith(b"PAR1\x15")


def read_parquet(stream: Stream, reading: Reading) -> Iterator[Record]:
    with needs_extra("this --input"):
        import pyarrow as arrow
        from pyarrow import parquet
    with ExitStack() as stack:
        file: Any = stream.file
        if stream.is_compressed or not file.seekable():  # the table of contents is at the end
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream.data, file)
            size = stream.bytes_read
        else:
            size = file.seek(0, 2)
        try:
            table = parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            for number, row in enumerate(_rows(table, stream.name, reading), start=1):
                stream.bytes_read = size * number // table.metadata.num_rows
                yield number, _content(row, reading)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UsageError(
                f"--input {stream.name} is not a whole Parquet file ({str(error).strip()}).\n"
                "Copy or download it again."
            ) from None


def _rows(table: Any, name: str, reading: Reading) -> Iterator[dict[str, Any]]:
    names = table.schema_arrow.names
    if missing := [key for key in reading.keys if key not in names]:
        raise UsageError(f"{name}: {no_such_key(missing[0], names, 'column')}")
    # Group by group, as the reader holds on to all that it has read in one call.
    for group in range(table.num_row_groups):
        for batch in table.iter_batches(_ROWS_AT_A_TIME, [group], reading.keys, use_threads=False):
            yield from batch.to_pylist()


def _content(row: dict[str, Any], reading: Reading) -> Content:
    for key, value in row.items():
        if isinstance(value, bytes):  # as older writers store strings
            with suppress(UnicodeError):
                row[key] = value.decode()
    try:
        texts = texts_of(row, reading.keys)
    except UsageError as error:
        return error
    return texts if sum(map(len, texts)) <= _lines.LONGEST_RECORD else _lines.too_long()
