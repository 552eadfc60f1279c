"""ImageCells: reads single images from parquet files, of which Arrow can give only whole pages.

A page may hold a thousand images. But Snappy, which LeRobot and Arrow use by default, compresses each 64 KiB of it on
its own. So one pass over a row group notes where those blocks and the images lie, and then an image costs its blocks.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ...core.files import BadFile, Folder, import_optional, reading
from ...kernels.snappy import BLOCK, find_blocks

_CELL = np.dtype([("page", np.uint32), ("start", np.uint32), ("size", np.uint32), ("checksum", np.uint64)])
# The numbers of the fields in parquet's PageHeader, and in its DataPageHeaderV2.
_PLAIN_SIZE, _STORED_SIZE, _V2 = 2, 3, 8
_DEFINITION_SIZE, _REPETITION_SIZE, _IS_COMPRESSED = 5, 6, 7


class Page(NamedTuple):
    """Where a page's values lie in the file. If they are compressed, `blocks` has where each begins, and their end."""

    place: int
    size: int  # Once they are decompressed.
    blocks: np.ndarray | None


class Chunk(NamedTuple):
    """One camera's images in one row group, with a `_CELL` for each row."""

    pages: list[Page]
    cells: np.ndarray


class ImageCells:
    """Threads may share it, and it keeps no file open."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, tuple[Path, list[int]]] = {}  # With the row at which each row group begins.
        self._chunks: dict[tuple[str, str, int], Chunk | None] = {}  # By file, camera and row group.
        self._lock = threading.Lock()

    def read(self, name: str, camera: str, row: int) -> tuple[Path, bytes] | None:
        """Returns the file and the encoded image in this row of it, or None if that cannot be read alone."""
        with self._lock:
            if name not in self._files:
                self._files[name] = _row_groups(self._folder.unchanged(name))
            path, starts = self._files[name]
            group = bisect_right(starts, row) - 1
            if (name, camera, group) not in self._chunks:
                self._folder.unchanged(name)
                found = None
                with suppress(BadFile), reading(path):  # The fault may be another episode's, which is to report it.
                    found = _find_images(path, camera, group)
                self._chunks[name, camera, group] = found
            chunk = self._chunks[name, camera, group]
        if chunk is None:
            return None
        page, start, size, checksum = chunk.cells[row - starts[group]].item()
        with path.open("rb", buffering=0) as file:
            image = _read_from_page(file, chunk.pages[page], start, size)
        if xxh3_64_intdigest(image) != checksum:
            cause = f"its image of {camera} in row {row} is damaged, or the file was replaced"
            raise BadFile(path, f"{cause} after the dataset was opened; open the dataset anew")
        return path, image


def _row_groups(path: Path) -> tuple[Path, list[int]]:
    with reading(path):
        metadata = import_optional("pyarrow.parquet", "lerobot").read_metadata(path)
    return path, [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]


def _read_from_page(file: BinaryIO, page: Page, start: int, size: int) -> bytes:
    """Returns other bytes, or none, if the file has changed."""
    if page.blocks is None:
        file.seek(page.place + start)
        return file.read(size)
    first, stop = start // BLOCK, (start + size - 1) // BLOCK + 1
    file.seek(page.place + page.blocks.item(first))
    stored = file.read(page.blocks.item(stop) - page.blocks.item(first))
    plain_size = min(page.size, stop * BLOCK) - first * BLOCK
    try:
        plain = _decompressed(_as_varint(plain_size) + stored, plain_size)
    except OSError:
        return b""
    return plain[start % BLOCK : start % BLOCK + size]


def _decompressed(stored: bytes, size: int) -> bytes:
    return import_optional("pyarrow", "lerobot").decompress(stored, size, "snappy", asbytes=True)


def _find_images(path: Path, camera: str, group: int) -> Chunk | None:
    """Looks in the pages for each image that Arrow reads, so their encoding need not be known.

    It returns None for another compression, or if an image is not there in one piece.
    """
    parquet, column = import_optional("pyarrow.parquet", "lerobot"), f"{camera}.bytes"
    with parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False) as table, path.open("rb") as file:
        metadata = table.metadata.row_group(group)
        stored = [each for each in map(metadata.column, range(metadata.num_columns)) if each.path_in_schema == column]
        if len(stored) != 1 or stored[0].compression not in ("SNAPPY", "UNCOMPRESSED"):
            return None
        unread, pages, cells = _pages(file, stored[0]), list[Page](), []
        seen: dict[int, tuple[int, ...]] = {}  # By checksum. A dictionary has equal images only once.
        plain, end = b"", 0  # The last page, and where the last image ends in it.
        for batch in table.iter_batches(16, [group], [column], use_threads=False):
            for image in batch.column(0).flatten()[0].to_pylist():
                if not image:
                    return None
                checksum = xxh3_64_intdigest(image)
                if checksum not in seen:
                    start = end + 4  # Usually just its length comes between.
                    start = start if plain.startswith(image, start) else plain.find(image, end)
                    while start < 0:
                        page, plain = next(unread, (None, b""))
                        if page is None:
                            return None
                        pages.append(page)
                        start = plain.find(image)
                    seen[checksum], end = (len(pages) - 1, start, len(image), checksum), start + len(image)
                cells.append(seen[checksum])
    return Chunk(pages, np.array(cells, _CELL)) if len(cells) == metadata.num_rows else None


def _pages(file: BinaryIO, column: Any) -> Iterator[tuple[Page, bytes]]:
    """Yields a column chunk's pages with their decompressed values. It stops at one that is not made of blocks."""
    end = file.seek(column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size
    while file.tell() < end:
        header = _read_struct(file)
        v2 = header.get(_V2, {})
        levels = len(file.read(v2.get(_DEFINITION_SIZE, 0) + v2.get(_REPETITION_SIZE, 0)))  # They are not compressed.
        place, size = file.tell(), header[_PLAIN_SIZE] - levels
        stored = file.read(header[_STORED_SIZE] - levels)
        if column.compression == "UNCOMPRESSED" or not v2.get(_IS_COMPRESSED, True) or not size:
            yield Page(place, size, None), stored
            continue
        plain, blocks = _decompressed(stored, size), np.empty((size - 1) // BLOCK + 2, np.int64)
        if not find_blocks(np.frombuffer(stored, np.uint8), len(_as_varint(size)), blocks):
            return
        del stored
        yield Page(place, size, blocks), plain


# Thrift's compact protocol, as far as page headers use it.


def _read_struct(file: BinaryIO) -> dict[int, Any]:
    """Returns the fields by their numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while head := file.read(1)[0]:
        number, kind = number + (head >> 4) if head >> 4 else _read_integer(file), head & 15
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _read_integer(file)
        elif kind == 8:  # Bytes, which only statistics have.
            file.seek(_read_varint(file), 1)
        elif kind == 12:
            fields[number] = _read_struct(file)
        else:
            raise ValueError(f"a page's header has a field of the type {kind}")
    return fields


def _read_integer(file: BinaryIO) -> int:
    value = _read_varint(file)
    return (value >> 1) ^ -(value & 1)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _as_varint(value >> 7)
