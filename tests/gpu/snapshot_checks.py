"""What PyTorch's memory viewer and graph trees assume of a snapshot."""

from itertools import pairwise


def check_segments(segments):
    ordered = sorted(segments, key=lambda segment: segment["address"])
    for before, after in pairwise(ordered):
        assert before["address"] + before["total_size"] <= after["address"]
    for segment in ordered:
        address = segment["address"]
        for part in segment["blocks"]:
            assert part["address"] == address
            assert part["size"] > 0
            assert part["state"] == "inactive" or 0 < part["requested_size"] <= part["size"]
            address += part["size"]
        assert address == segment["address"] + segment["total_size"]
        active = [part for part in segment["blocks"] if part["state"] != "inactive"]
        assert segment["active_size"] == sum(part["size"] for part in active)
        assert segment["requested_size"] == sum(part["requested_size"] for part in active)
        assert segment["allocated_size"] == sum(part["size"] for part in active if part["state"] == "active_allocated")


class Rewind:
    """Undoes a trace from the final state by the viewer's rules, and fails where the viewer would."""

    def __init__(self, segments):
        self.segments = {(part["address"], part["address"] + part["total_size"], part["stream"]) for part in segments}
        active = [part for segment in segments for part in segment["blocks"] if part["state"] != "inactive"]
        self.blocks = {part["address"]: part["requested_size"] for part in active}
        self.freed = {part["address"] for part in active if part["state"] == "active_pending_free"}
        self.live = self.peak_live = sum(self.blocks.values())
        self.peak_held = self.held

    @property
    def held(self):
        return sum(end - start for start, end, _ in self.segments)

    def undo(self, event):
        action = event["action"]
        if action in ("oom", "snapshot"):
            return
        start, size = event["addr"], event["size"]
        if action == "alloc":
            assert start not in self.freed, event
            assert self.blocks.pop(start) == size, event
            self._around(start, start + size)
            self.live -= size
        elif action == "free_requested":
            self.freed.remove(start)
        elif action == "free_completed":
            assert start not in self.blocks, event
            self._around(start, start + size)
            self.blocks[start] = size
            self.freed.add(start)
            self.live += size
            self.peak_live = max(self.peak_live, self.live)
        elif action in ("segment_free", "segment_unmap"):
            self._add(start, start + size, event["stream"], merge=action == "segment_unmap")
        else:
            assert action in ("segment_alloc", "segment_map")
            self._remove(start, start + size, whole=action == "segment_alloc")

    def _around(self, start, end):
        found = [segment for segment in self.segments if segment[0] <= start and end <= segment[1]]
        assert found, f"no one segment holds {start:#x} to {end:#x}"
        return found[0]

    def _add(self, start, end, stream, merge):
        for other in list(self.segments):
            assert other[1] <= start or end <= other[0], "segments overlap"
            if merge and other[2] == stream and (other[1] == start or other[0] == end):
                self.segments.remove(other)
                start, end = min(start, other[0]), max(end, other[1])
        self.segments.add((start, end, stream))
        self.peak_held = max(self.peak_held, self.held)

    def _remove(self, start, end, whole):
        assert not any(address < end and start < address + size for address, size in self.blocks.items())
        low, high, stream = self._around(start, end)
        assert not whole or (low, high) == (start, end)
        self.segments.remove((low, high, stream))
        self.segments |= {(a, b, stream) for a, b in ((low, start), (end, high)) if a < b}


def rewind(snapshot):
    """Checks the first device's segments and trace, and returns the state before the trace."""
    segments = [segment for segment in snapshot["segments"] if segment["device"] == 0]
    check_segments(segments)
    state = Rewind(segments)
    for event in reversed(snapshot["device_traces"][0]):
        state.undo(event)
    return state
