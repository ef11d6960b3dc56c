"""Expert parallelism with masked ranks, on every device. Each scenario is collective, and takes three ranks or more."""

import contextlib
import dataclasses
import functools
import itertools
import os

import torch
from ep_scenarios import SIZE, finish, meet

from pagewell.ep import _verify
from pagewell.ep._verify.compare import same
from pagewell.ep._verify.problem import problem_for


@contextlib.contextmanager
def short_timeout(group, seconds):
    """For buffers made in the block. Ranks may share the environment."""
    meet(group)
    before = os.environ.get("PAGEWELL_EP_TIMEOUT", "")
    meet(group)
    os.environ["PAGEWELL_EP_TIMEOUT"] = str(seconds)
    yield
    meet(group)
    os.environ["PAGEWELL_EP_TIMEOUT"] = before


class Shrinking:
    """A buffer that masks late ranks. Each call only sends, and returns what receives it and checks the result.

    The ranks meet between the two, so the timeout falls only on those that stay away, however slow the machine is.
    """

    def __init__(self, group, device, size=SIZE):
        self.group, self.device = group, device
        with short_timeout(group, 0.1):
            self.buffer = _verify.low_latency.new_buffer(group, device, size, enable_shrink=True)
        self.waited = torch.zeros(group.size(), dtype=torch.int64, device=device)

    def meet(self):
        finish(self.device)
        meet(self.group)

    def masked(self):
        status = torch.empty(self.group.size(), dtype=torch.int32, device=self.device)
        self.buffer.low_latency_query_mask_buffer(status)
        return status.nonzero()[:, 0].tolist()

    def dispatch(self, size=SIZE):
        problem = self.problem = problem_for(self.group, self.device, size)
        rows, counts, self.handle, _, hook = self.buffer.low_latency_dispatch(
            problem.x, problem.ids, size.most, problem.experts, None, self.waited, False, return_recv_hook=True
        )
        self.rows = rows

        def receive(absent=()):
            hook()
            real = torch.arange(rows.shape[1], device=self.device) < counts[:, None]
            heard = problem.laid_out(~torch.isin(problem.source_ranks, torch.tensor(absent)), True)
            same("recv_x", rows[real], problem.laid_out(problem.all["x"], True)[heard])
            rows[real] = problem.laid_out(problem.all["answers"], True, by_column=True)[heard]

        return receive

    def combine(self):
        problem = self.problem
        total, _, hook = self.buffer.low_latency_combine(
            self.rows, problem.ids, problem.weights, self.handle, return_recv_hook=True
        )

        def receive(absent=()):
            hook()
            same("the sum", total, problem.weighted(absent))

        return receive

    def make(self, *calls, absent=(), away=False):
        """Whole calls, which a rank that is `away` misses."""
        for call in calls:
            receive = None if away else call()
            self.meet()
            if receive:
                receive(absent)


def masked_ranks_are_left_out(group, device):
    """The last rank stays away. The others wait for it once."""
    rank, last = Shrinking(group, device), group.size() - 1
    away = group.rank() == last
    rank.make(rank.dispatch, rank.combine, absent=[last], away=away)
    waited = int(rank.waited[last])
    rank.make(rank.dispatch, rank.combine, absent=[last], away=away)
    assert away or (rank.masked() == [last] and 0 < waited == rank.waited[last])

    rank.buffer.low_latency_update_mask_buffer(0, True)
    rank.buffer.pause()
    rank.buffer.resume()
    assert 0 in rank.masked()
    rank.buffer.low_latency_clean_mask_buffer()
    rank.make(rank.dispatch, rank.combine)


def the_size_hint_has_room_for_every_share(group, device):
    """With fewer experts a rank than choices a token, and with more."""
    for local, topk, most, hidden in ((1, 3, 1, 8), (2, 5, 16, 2048), (3, 8, 9, 136), (33, 32, 9, 8)):
        size = _verify.Size(most, hidden, topk, local)
        rank = Shrinking(group, device, size)
        rank.make(functools.partial(rank.dispatch, size), rank.combine)


def a_slow_rank_spoils_nothing(group, device):
    """The last rank makes a call that the others gave up on, while a later call's rows lie in their staging."""
    last = group.size() - 1
    slow = group.rank() == last
    for missed, hit in itertools.product(("dispatch", "combine"), repeat=2):
        rank = Shrinking(group, device)
        other = functools.partial(rank.dispatch, dataclasses.replace(SIZE, most=17, hidden=400, seed=1))
        rank.make(rank.dispatch)
        rank.make(getattr(rank, missed), other, absent=[last], away=slow)
        receive = None if slow else other() if hit == "dispatch" else rank.combine()
        rank.meet()
        if slow:
            getattr(rank, missed)()
        rank.meet()
        if receive:
            receive([last])
        rank.meet()


def mask_each_other(rank, masked):
    """The last rank and the others. Returns those that this one is cut off from."""
    last = rank.group.size() - 1
    others = list(range(last)) if rank.group.rank() == last else [last]
    for other in others:
        rank.buffer.low_latency_update_mask_buffer(other, masked)
    rank.meet()
    return others


def a_rank_that_kept_in_step_can_be_unmasked(group, device):
    rank = Shrinking(group, device)
    rank.make(rank.dispatch, rank.combine, absent=mask_each_other(rank, True))
    mask_each_other(rank, False)
    rank.make(rank.dispatch, rank.combine)
    assert rank.masked() == []

    # Between a dispatch and its combine, it has no rows to return.
    others = mask_each_other(rank, True)
    rank.make(functools.partial(rank.dispatch, dataclasses.replace(SIZE, seed=1)), absent=others)
    mask_each_other(rank, False)
    rank.make(rank.combine, absent=others)
    assert rank.masked() == others


def unmasking_spares_a_rank_that_is_still_reading(group, device):
    rank, last = Shrinking(group, device), group.size() - 1
    slow = group.rank() == last
    other = functools.partial(rank.dispatch, dataclasses.replace(SIZE, seed=1))
    receive = rank.dispatch()
    rank.meet()
    if not slow:
        receive()
    for masked in (True, False):
        rank.buffer.low_latency_update_mask_buffer(last, masked and not slow)
        rank.make(other, absent=[last], away=slow)
    if slow:
        receive()
    assert rank.masked() == ([] if slow else [last])


SCENARIOS = (
    masked_ranks_are_left_out,
    the_size_hint_has_room_for_every_share,
    a_slow_rank_spoils_nothing,
    a_rank_that_kept_in_step_can_be_unmasked,
    unmasking_spares_a_rank_that_is_still_reading,
)
