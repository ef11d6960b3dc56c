import enum
from pathlib import Path

from torch import Tensor

MOST_EXPERTS: int
MOST_TOPK: int
SCALE_CHANNELS: int

class Verb(enum.Enum):
    dispatch = 1
    synced_dispatch = 2
    cached_dispatch = 3
    combine = 4
    low_latency_dispatch = 5
    low_latency_combine = 6

class Shape:
    verb: Verb
    experts: int
    topk: int
    row_bytes: int
    scales: int
    max_tokens: int
    expanded: int
    weighted: int
    legacy: int
    per_choice: int
    separate: int
    def __init__(
        self,
        verb: Verb,
        experts: int,
        topk: int,
        max_rows: int,
        max_tokens: int,
        alignment: int,
        expanded: bool,
        legacy: bool,
        /,
    ) -> None: ...
    def fields(self) -> list[int]: ...

class Tables(enum.Enum):
    of_counts = 0
    of_rows = 1
    all = 2

class _Address:
    def __get__(self, call: Call, owner: type) -> int: ...
    def __set__(self, call: Call, value: Tensor | None) -> None: ...

class Call:
    shape: Shape
    tokens: int
    id_bytes: int
    rows: int
    scale_row_stride: int
    scale_column_stride: int
    scale_block: int
    round_scales: int
    pack_scales: int
    zero_padding: int
    rank_groups: int
    x: _Address
    scales: _Address
    ids: _Address
    weights: _Address
    origins: _Address
    first_bias: _Address
    second_bias: _Address
    terms: _Address
    starts: _Address
    out: _Address
    out_scales: _Address
    out_ids: _Address
    out_weights: _Address
    metadata: _Address
    rank_sums: _Address
    expert_sums: _Address
    expert_counts: _Address
    statistics: _Address
    sources: _Address
    ranges: _Address
    waited: _Address
    def __init__(self, shape: Shape, tokens: int, id_bytes: int, peers: int, nodes: int, /) -> None: ...
    def place_tables(self, which: Tables, memory: int, /) -> int: ...
    def along_routes(self, verb: Verb, expanded: bool, /) -> Call: ...

class Queue:
    def __init__(self, stream: int, sms: int, epilogue: int) -> None: ...

class Counts:
    @property
    def max_tokens(self) -> int: ...
    @property
    def received(self) -> int: ...
    @property
    def experts(self) -> list[int]: ...

class Toolchain:
    def __init__(self, library: str, sources: Path, cache: Path, /) -> None: ...

class Exchange:
    def __init__(
        self,
        kind: str,
        index: int,
        peer: int,
        peers: int,
        node: int,
        nodes: int,
        staging: int,
        spare: int,
        lendable: int,
        anywhere: bool,
        masks_late: bool,
        timeout: float,
        host_timeout: float,
        toolchain: Toolchain,
    ) -> None: ...
    @property
    def tag(self) -> str: ...
    @property
    def failed(self) -> bool: ...
    @property
    def last_ticket(self) -> int: ...
    @property
    def concluded(self) -> int: ...
    def check(self) -> None: ...
    def memory(self) -> Tensor: ...
    def masks(self) -> Tensor: ...
    def lend(self, rows: int, row_bytes: int, /) -> Tensor | None: ...
    def follow(self, stream: int, /) -> None: ...
    def token(self) -> bytes: ...
    def connect(self, tokens: list[bytes], /) -> None: ...
    def connect_in_process(self, peers: list[Exchange], /) -> None: ...
    def disconnect(self) -> None: ...
    def close(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def route(self, call: Call, queue: Queue, /) -> Counts: ...
    def dispatch(self, call: Call, queue: Queue, /) -> None: ...
    def combine(self, call: Call, queue: Queue, /) -> None: ...
    def start(self, call: Call, queue: Queue, /) -> None: ...
    def finish(self, call: Call, queue: Queue, /) -> None: ...
    def barrier(self, queue: Queue, /) -> None: ...
    def refuse(self, mine: Shape, rank: int, theirs: list[int], queue: Queue, /) -> None: ...
    def quantise(self, call: Call, queue: Queue, /) -> None: ...
    def total(self, call: Call, queue: Queue, /) -> None: ...

def compile(toolchain: Toolchain, topk: int, row_bytes: int, masks_late: bool, architecture: int, /) -> int: ...
