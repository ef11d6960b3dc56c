"""`ElasticBuffer`'s engram tables: embeddings that stay in the ranks' host memory, and are fetched by index."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep import _checks
from pagewell.ep._channel import Channel
from pagewell.ep._checks import as_bytes, require, up
from pagewell.ep._dispatcher import PAGE, Dispatcher
from pagewell.ep._rail import Rail
from pagewell.ep._streams import Work

_DTYPES = torch.bfloat16, torch.float8_e4m3fn
_MOST_ENTRIES = 2**31 - 1  # Of all ranks.
_MOST_INDICES = 2**30  # Times the nodes.


class _Tables(Channel):
    """Its window is this rank's table. It holds no memory of the device's, so a pause leaves it as it is."""

    engram: native.Engram | None = None
    entries = hidden = 0  # Zero while the table is being written.
    dtype = torch.bfloat16
    scales: Tensor | None = None

    def __init__(self, buffer: Channel, size: int, timeouts: tuple[float, float]) -> None:
        members = buffer.members
        super().__init__(members, torch.device("cpu"), size, 0, timeouts, railed=False)

        def open_engram() -> None:
            self.engram = native.Engram(self.exchange, buffer.exchange, members.in_process)

        members.together(open_engram)
        if members.in_process and (engram := self.engram) is not None:
            threads = members.gather(engram)
            members.together(lambda: engram.connect(threads))

    def pause(self) -> None:
        pass

    def check(self) -> None:
        if self.engram is not None:
            self.engram.check()

    def close(self) -> None:
        engram, self.engram, self.scales = self.engram, None, None
        if engram is not None:
            engram.close()
        super().close()

    def lookup(self, indices: Tensor, out: Tensor) -> native.Lookup:
        row_bytes = self.hidden * self.dtype.itemsize
        return native.Lookup(self.entries, row_bytes, indices.data_ptr(), indices.numel(), out.data_ptr())


class Engrams(Dispatcher):
    _num_cpu_bytes = 0
    _tables: _Tables | None = None

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, num_max_tokens_per_rank: int, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[int, int]:
        """The device's part of `num_bytes`, which is DeepEP's figure, and `num_cpu_bytes`."""
        entry = up(hidden * dtype.itemsize, 32)
        return up(entry * num_max_tokens_per_rank, PAGE), up(entry * num_entries, PAGE)

    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        """Copy this rank's [entries, hidden] table to the host. It is collective, and waits for the device.

        `sf` has the scales of all ranks' FP8 entries. It is kept, not copied.
        """
        buffer = self._live()[0]
        on_host = isinstance(storage, Tensor) and storage.device.type == "cpu"
        storage = _checks.rows("storage", storage, storage.device if on_host else self._device, _DTYPES, (None, None))
        entries, hidden = storage.shape
        require(0 < entries * self.num_ranks <= _MOST_ENTRIES, "all ranks' entries must be from 1 to 2^31 - 1.")
        require(
            storage.nbytes <= self._num_cpu_bytes,
            f"storage has {storage.nbytes} bytes, and num_cpu_bytes is {self._num_cpu_bytes}. "
            "Size the buffer with get_engram_storage_size_hint().",
        )
        require((sf is None) == (storage.dtype == torch.bfloat16), "FP8 storage needs sf, and BF16 storage takes none.")
        _checks.optional("sf", sf, self._device, _checks.SCALE_DTYPES, (entries * self.num_ranks, None))

        members = self._agree("the engram table", (entries, hidden, storage.dtype, self._num_cpu_bytes))
        if self._tables is None:
            self._tables = _Tables(buffer, self._num_cpu_bytes, self._timeouts)
            self._channels += (self._tables,)
        tables = self._tables
        tables.entries = 0

        def write() -> None:
            tables.exchange.memory()[0, : storage.nbytes].copy_(as_bytes(storage))

        members.together(write)
        tables.entries, tables.hidden, tables.dtype, tables.scales = entries, hidden, storage.dtype, sf

    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], tuple[Tensor, Tensor | None]]:
        """Start to fetch [tokens, n] entries, numbered through all ranks' tables. On several nodes it is collective.

        The function that it returns makes the current stream wait, and gives [tokens, n * hidden] and the scales.
        """
        buffer, tables = self._live()[0], self._tables
        buffer.ready()
        if tables is None or tables.engram is None or not tables.entries:
            raise AssertionError("the buffer has no engram table. Call engram_write() on every rank first.")
        indices = _checks.tensor("indices", indices, self._device, (torch.int32,), (None, None))
        require(indices.numel() * self.num_rdma_ranks <= _MOST_INDICES, "indices * nodes is over 2^30. Fetch fewer.")
        self._check_qps(num_qps)
        tables.check()
        tokens, each = indices.shape
        with Work(self._side, self._default_sms(), asynchronous=True) as work:
            rows, scales = indices.new_empty(tokens, each * tables.hidden, dtype=tables.dtype), None
            lookup = tables.lookup(indices, rows)
            if (table := tables.scales) is not None:
                scales = native.new_scales(table, tokens, each * table.shape[1], use_tma_aligned_col_major_sf)
                lookup.set_scales(table.data_ptr(), table.shape[1], each, scales.data_ptr(), *scales.stride())
            work.tensors += indices, rows, table, scales
            if buffer.rail is not None:
                _fetch_distant(buffer, buffer.rail, tables, work, indices, lookup)
            tables.engram.fetch(lookup, serving=False, queue=work.queue)
        event = work.event

        def wait() -> tuple[Tensor, Tensor | None]:
            event.current_stream_wait()
            return rows, scales

        return wait


def _fetch_distant(
    buffer: Channel, rail: Rail, tables: _Tables, work: Work, indices: Tensor, lookup: native.Lookup
) -> None:
    """Indices cross to the other nodes as tokens do, and entries come back as the results of experts do."""
    members = buffer.members
    shape = native.Shape(native.Verb.engram_fetch, tables.entries * members.size, 1, 0, 0, 1, False, False)
    crossing = rail.plan(buffer.exchange, shape, work.queue, indices.view(indices.numel(), 1))
    (wanted,) = rail.forward(crossing, [crossing.ids])
    assert wanted is not None and crossing.tables is not None and tables.engram is not None
    lanes = crossing.lanes
    served = indices.new_empty(members.nodes, lanes.width, tables.hidden * tables.dtype.itemsize, dtype=torch.uint8)
    for node, count in enumerate(lanes.received):
        if node != members.node:
            theirs = tables.lookup(wanted[node * lanes.width :][:count], served[node])
            tables.engram.fetch(theirs, serving=True, queue=work.queue)
    (returned,) = rail.backward(crossing, [served])
    lookup.set_returned(returned.data_ptr(), crossing.tables[0].data_ptr(), lanes.stride)
    work.tensors += returned, crossing.tables
