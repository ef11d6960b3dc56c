"""`Buffer`'s tuning."""

import dataclasses

from pagewell.ep._checks import require, up

_RECORD_BYTES = 2056  # Allowed beside each row, for its ids, weights and scales.


@dataclasses.dataclass
class Config:
    """`num_sms` limits the kernels. The chunk sizes only scale the size hints."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        require(
            0 < self.num_max_nvl_chunked_send_tokens < self.num_max_nvl_chunked_recv_tokens,
            "the NVL send chunk must be positive, and smaller than the receive chunk.",
        )
        require(
            0 < 2 * self.num_max_rdma_chunked_send_tokens <= self.num_max_rdma_chunked_recv_tokens,
            "the RDMA send chunk must be positive, and at most half of the receive chunk.",
        )

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return self._hint(min(num_ranks, 8) * self.num_max_nvl_chunked_recv_tokens, hidden_bytes)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Normal mode allocates none of it: traffic between nodes goes through the process group."""
        nodes = num_ranks // 8 if num_ranks > 8 else 0
        return self._hint(2 * nodes * self.num_max_rdma_chunked_recv_tokens, hidden_bytes)

    def _hint(self, rows: int, hidden_bytes: int) -> int:
        return up(max(self.num_sms // 2, 1) * rows * (hidden_bytes + _RECORD_BYTES), 128)
