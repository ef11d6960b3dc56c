"""Seeded inputs for all ranks, which each rank makes for itself, and the results that it must get."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagewell import ep
from pagewell.ep._verify import reference
from pagewell.ep._verify.compare import bits


@dataclasses.dataclass(frozen=True)
class Size:
    most: int  # Tokens a rank.
    hidden: int
    topk: int
    local: int  # Experts a rank.
    fewer: int = 1  # Each rank has this many fewer tokens than the one before, or none.
    seed: int = 0


@functools.lru_cache(2)
def _inputs(size: Size, ranks: int) -> tuple[list[int], dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(size.seed)
    tokens = [max(size.most - rank * size.fewer, 0) for rank in range(ranks)]
    total, experts = sum(tokens), size.local * ranks

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def addends(*shape: int) -> Tensor:
        """Huge ones swallow small ones and then cancel, so that any other order of addition shows."""
        values = uniform(*shape, min(size.hidden, 264)) * 4 - 2
        values = torch.where(values.abs() > 1.2, values.sign() * 2**26, values).bfloat16()
        return values[..., torch.arange(size.hidden) % values.shape[-1]]

    skewed = uniform(total, experts) + torch.linspace(0, 0.3, experts)
    ids = skewed.topk(size.topk).indices.gather(1, uniform(total, size.topk).argsort(1))
    ids[(uniform(total, size.topk) < 0.15) | (uniform(total, 1) < 0.05)] = -1
    x = ((uniform(total, size.hidden) - 0.5) ** 5 * (uniform(total, 1) * 30 - 15).exp2()).bfloat16()
    weights = uniform(total, size.topk) + 0.1
    return tokens, {
        "x": x,
        "ids": ids,
        "weights": weights,
        "answers": addends(total, size.topk),
        "biases": addends(total, 2),
    }


class Problem:
    """One rank's view. The expert in column k of token t answers with `answers[t, k]`."""

    def __init__(self, size: Size, rank: int, nodes: int, peers: int, device: torch.device) -> None:
        self.size, self.rank, self.nodes, self.peers, self.device = size, rank, nodes, peers, device
        self.ranks = nodes * peers
        self.experts = size.local * self.ranks
        tokens, self.all = _inputs(size, self.ranks)
        self.own = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
        self.source_ranks = torch.arange(self.ranks).repeat_interleave(torch.tensor(tokens))
        self.indices = torch.cat([torch.arange(count) for count in tokens])
        self.x, self.ids, self.weights = (self.all[name][self.own].to(device) for name in ("x", "ids", "weights"))
        self.biases = [bias.contiguous().to(device) for bias in self.all["biases"][self.own].unbind(1)]
        self.arrivals = functools.cache(self._arrivals)
        self.quantised = functools.cache(functools.partial(reference.quantise, self.all["x"]))

    def _arrivals(self, alignment: int) -> reference.Arrivals:
        experts = range(self.rank * self.size.local, (self.rank + 1) * self.size.local)
        return reference.dispatch(self.all["ids"], experts, alignment)

    def laid_out(self, values: Tensor, expanded: bool, alignment: int = 1, by_column: bool = False) -> Tensor:
        """`values` has a row for each token of all ranks, or with `by_column` for each choice. Padding is zero."""
        arrivals, plain = self.arrivals(alignment), bits(values)
        if expanded:
            index, column = (arrivals.expanded_rows >= 0).nonzero().unbind(1)
            chosen = plain[arrivals.tokens[index], column] if by_column else plain[arrivals.tokens[index]]
            rows = chosen.new_zeros(arrivals.size, *chosen.shape[1:])
            rows[arrivals.expanded_rows[index, column]] = chosen
        else:
            rows = plain[arrivals.tokens, arrivals.last_columns] if by_column else plain[arrivals.tokens]
        return rows.view(values.dtype).to(self.device)

    def combined(self, expanded: bool, by_rank: bool, by_node: bool, biases: int, legacy: bool = False) -> Tensor:
        """`by_rank` and `by_node` say who rounds a partial sum."""
        terms, holders = self.all["answers"][self.own], self.all["ids"][self.own] // self.size.local
        present = holders >= 0 if expanded else reference.last_of_each(holders)
        if legacy:
            holders, order = holders.sort(stable=True)
            terms, present = terms.gather(1, order[:, :, None].expand_as(terms)), present.gather(1, order)
        if expanded and by_rank:
            terms, present = reference.partial_sums(terms, present, holders)
        if by_node and self.nodes > 1:
            terms, present = reference.partial_sums(terms, present, holders // self.peers)
        return reference.final_sum(terms, present, self.all["biases"][self.own].unbind(1)[:biases]).to(self.device)

    def weighted(self, absent: Sequence[int] = ()) -> Tensor:
        ids, weights = self.all["ids"][self.own], self.all["weights"][self.own]
        present = (ids >= 0) & ~torch.isin(ids // self.size.local, torch.tensor(absent, dtype=torch.int64))
        return reference.weighted_sum(self.all["answers"][self.own], present, weights).to(self.device)

    def bias(self, count: int) -> Tensor | tuple[Tensor, Tensor] | None:
        return (None, self.biases[0], (self.biases[0], self.biases[1]))[count]


def problem_for(group: Any, device: torch.device, size: Size) -> Problem:
    return Problem(size, group.rank(), *ep.get_physical_domain_size(group), device)
