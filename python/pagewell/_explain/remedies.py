"""What to try, given what holds the memory."""

from collections.abc import Callable, Iterator

from pagewell._base.text import size_text
from pagewell._explain.analysis import Explanation, Holder
from pagewell._explain.stacks import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, OTHER, PARAMETERS, Place

_WORTH_A_REMEDY = 0.02  # Of the live bytes.
_LARGE_SHARE = 0.25
_LEAST_WASTE = 256 << 20

_BY_KIND = {
    PARAMETERS: "Parameters hold {}. Check that only one copy of the model is live, then try a narrower dtype, "
    "quantization, or sharding with FSDP.",
    GRADIENTS: "Gradients and the backward pass hold {}. Clear them with zero_grad(set_to_none=True), train fewer "
    "parameters, or shard them with FSDP.",
    OPTIMIZER_STATE: "Optimizer state holds {}. Try an 8-bit or factored optimizer, train fewer parameters, or shard "
    "it with FSDP or ZeRO.",
    ACTIVATIONS: "Activations hold {}. Use a smaller batch with gradient accumulation, shorter sequences, or gradient "
    "checkpointing.",
}
_WITHOUT_BACKWARD = (
    "Activations hold {}, and no backward pass has run. If this is inference, put it under torch.inference_mode(). "
    "Otherwise use a smaller batch, shorter sequences, or gradient checkpointing."
)


def remedies(explanation: Explanation, name: Callable[[Place], str] = str) -> list[str]:
    """The likeliest first."""
    live = explanation.live_bytes
    leaks = [holder for holder in explanation.growing if holder.grown >= _WORTH_A_REMEDY * live]
    found = [_for_growth(holder, name(holder.place)) for holder in leaks[:2]]
    found += _for_large_blocks(explanation, leaks, name)
    if not found and live:
        found += _for_largest_kind(explanation)
    waste = (explanation.reserved_bytes or 0) - explanation.peak_live_bytes
    if waste >= max(_LEAST_WASTE, explanation.peak_live_bytes / 10):
        found.append(
            f"The allocator reserved {size_text(waste)} more than was ever live. `pagewell replay` shows how much of "
            "that pagewell would save."
        )
    return found


def _for_growth(holder: Holder, place: str) -> str:
    kind = holder.growing_part.kind
    if holder.lengthens:
        return (
            f"{place} makes a longer tensor in every step, as torch.cat onto a buffer or a key-value cache does. Bound "
            "its length, reset it, or keep it on the CPU."
        )
    if holder.freed_in is not None:
        return (
            f"What {place} makes piles up until step {holder.freed_in}, and is then freed. If those are results that "
            "you collect, store .item() or .detach().cpu() of each."
        )
    if kind == ACTIVATIONS:
        return (
            f"What {place} makes is kept from step to step. A loss or an output that you store or add up keeps its "
            "whole graph: use loss.item() or .detach().cpu(), and evaluate under torch.no_grad()."
        )
    if kind == GRADIENTS:
        return (
            f"The gradients of {place} are kept from step to step. Look for a list or a hook that stores them, and for "
            "create_graph=True."
        )
    if kind == PARAMETERS:
        return f"{place} makes parameters again and again, and the old ones stay. Build the model once, or delete them."
    return (
        f"What {place} makes is kept from step to step. Find the list, dict or cache that stores it, and store "
        ".item() or .cpu() there, or bound it."
    )


def _for_large_blocks(explanation: Explanation, leaks: list[Holder], name: Callable[[Place], str]) -> Iterator[str]:
    advice = "Check its shape, and compute it in chunks, for a smaller batch or in a narrower dtype."
    failed = explanation.failed
    if failed and failed.requested >= _LARGE_SHARE * failed.live:
        yield f"{name(failed.place)} asked for {size_text(failed.requested)} at once. {advice}"
        return
    for holder in explanation.holders[:1]:
        if not holder.place.file or holder.kind == PARAMETERS or holder in leaks:
            return
        if holder.largest_block >= _LARGE_SHARE * explanation.live_bytes:
            yield f"{name(holder.place)} holds a single tensor of {size_text(holder.largest_block)}. {advice}"
        elif holder.kind == OTHER and 2 * holder.bytes >= explanation.live_bytes:
            yield f"{name(holder.place)} holds {size_text(holder.bytes)} at once. {advice}"


def _for_largest_kind(explanation: Explanation) -> Iterator[str]:
    kinds = explanation.kinds
    kind = max(_BY_KIND, key=kinds.__getitem__)
    share = kinds[kind] / explanation.live_bytes
    if share >= _LARGE_SHARE:
        text = _WITHOUT_BACKWARD if kind == ACTIVATIONS and not explanation.trains else _BY_KIND[kind]
        yield text.format(f"{share:.0%}")
