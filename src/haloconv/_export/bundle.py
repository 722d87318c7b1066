"""Writes a bundle. c/bundle.h describes the format, and reads it."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from haloconv._backends.cuda.common.launch import MAP_BYTES, TensorMap
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.halo.spec import READY_TOKEN
from haloconv._export.recording import ARRAYS, Recording, Step

MAGIC = b"HALOCONV"
FORMAT_VERSION = 1

Source = tuple[str, str]  # a kernel's entry point and stub
Span = tuple[int, int]  # the first of a table's rows, and their count

_TOKEN = len(ARRAYS)  # in the place of an array
_LAST_WORD = 2**64 - 1


def sources_of(recordings: Iterable[Recording]) -> list[Source]:
    return list(dict.fromkeys((s.launch.name, s.launch.stub) for each in recordings for s in each.pack + each.run))


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *(value & _LAST_WORD for value in values))


class _Table:
    """Equal runs of rows are stored once. A row of data is a word."""

    def __init__(self) -> None:
        self.data, self.count = bytearray(), 0
        self._spans: dict[bytes, Span] = {}

    def _add(self, data: bytes, count: int) -> Span:
        if data not in self._spans:
            self._spans[data] = self.count, count
            self.data += data
            self.count += count
        return self._spans[data]

    def rows(self, rows: Iterable[bytes]) -> Span:
        listed = list(rows)
        return self._add(b"".join(listed), len(listed))

    def words(self, data: bytes) -> Span:
        data += bytes(-len(data) % 8)
        return self._add(data, len(data) // 8)


class _Writer:
    def __init__(self) -> None:
        self.tables = [_Table() for _ in range(7)]
        self.cards, self.kernels, self.plans, self.launches, self.patches, self.maps, self.data = self.tables

    def _map(self, view: TensorMap) -> int:
        from haloconv._backends.cuda.runtime import tensor_maps  # here, as it needs NVIDIA's packages

        row = _words(*view.sizes, *view.strides)
        row += struct.pack("<16I", *view.box, *view.steps, *map(int, tensor_maps.settings(view)), 0)
        return self.maps.rows([row])[0]

    def _patches(self, step: Step) -> Iterator[bytes]:
        launch = step.launch
        places = dict(zip(launch.pointers, step.places, strict=True))
        for i, view in enumerate(launch.maps):
            if view and (place := places[view.pointer]):
                yield _words(MAP_BYTES * i, ARRAYS.index(place.array), place.offset + view.offset, 1 + self._map(view))
        for i, place in enumerate(step.places):
            if place:
                yield _words(launch.pointers_offset + 8 * i, ARRAYS.index(place.array), place.offset, 0)
        for i, value in enumerate(launch.values, start=len(launch.pointers)):
            if value == READY_TOKEN:
                yield _words(launch.pointers_offset + 8 * i, _TOKEN, 0, 0)

    def _launch(self, step: Step, numbers: Mapping[Source, int]) -> bytes:
        launch = step.launch
        parameter = launch.blank_parameter.replace(_words(READY_TOKEN), bytes(8))  # so that an export repeats exactly
        shape = numbers[launch.name, launch.stub], launch.blocks, launch.threads, launch.shared_bytes
        return _words(*shape, *self.data.words(parameter), *self.patches.rows(self._patches(step)))

    def _plan(self, plan: Recording, numbers: Mapping[Source, int]) -> bytes:
        pack, run = (self.launches.rows(self._launch(s, numbers) for s in steps) for steps in (plan.pack, plan.run))
        scratch = plan.packed_bytes, plan.workspace_offset, plan.workspace_bytes
        return plan.key + _words(plan.least_sms, *plan.array_bytes, *scratch, *pack, *run)

    def card(self, target: Target, recordings: Sequence[Recording], images: Mapping[Source, bytes]) -> bytes:
        numbers = {source: i for i, source in enumerate(images)}
        kernels = self.kernels.rows(
            _words(*self.data.words(name.encode() + b"\0"), *self.data.words(image + b"\0"))
            for (name, _), image in images.items()
        )
        ordered = sorted(recordings, key=lambda plan: (plan.key, -plan.least_sms))
        plans = self.plans.rows(self._plan(plan, numbers) for plan in ordered)
        return _words(target.capability, target.shared_bytes, target.starts_early, *kernels, *plans)


def encode(recordings: Mapping[Target, Sequence[Recording]], images: Mapping[Target, Mapping[Source, bytes]]) -> bytes:
    writer = _Writer()
    writer.cards.rows(writer.card(target, plans, images[target]) for target, plans in recordings.items())
    body = _words(*(table.count for table in writer.tables)) + b"".join(table.data for table in writer.tables)
    head = struct.Struct("<8sIIQ")
    return head.pack(MAGIC, FORMAT_VERSION, zlib.crc32(body), head.size + len(body)) + body
