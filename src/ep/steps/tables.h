// The routing that a handle keeps: its tables, and the rows that follow from them.
#pragma once

#include "ep/steps/call.h"

namespace pagewell::ep {

inline Offset choices_of(const Call& call) { return Offset{call.nodes} * call.tokens * topk_of(call); }
/// In ints.
inline Offset choices_size(const Call& call) {
  return choices_of(call) * 4 + Offset{call.nodes} * tiles_of(call) * bins_of(call);
}

/// For each bin: first the tile's count, and once tallied, the count of the lane's earlier tiles.
inline int* tile_of(const Call& call, int lane, int tile) {
  return reinterpret_cast<int*>(call.choices + choices_of(call)) +
         (Offset{lane} * tiles_of(call) + tile) * bins_of(call);
}

/// In ints: [sources + 3][bins].
inline Offset starts_size(const Call& call) { return Offset{sources_of(call) + 3} * bins_of(call); }

/// This is how many tokens of lower sources go to the bin.
inline int& start_of(const Call& call, int source, int bin) { return call.starts[source * bins_of(call) + bin]; }
inline int total_of(const Call& call, int bin) { return start_of(call, sources_of(call), bin); }
inline int& routed_at(const Call& call) { return start_of(call, sources_of(call) + 1, 0); }
/// The first row of one of the node's experts, in its peer's expanded layout.
inline int& block_of(const Call& call, int expert) { return start_of(call, sources_of(call) + 1, call.peers + expert); }
/// With `masks_late`: whether the dispatch had masked the peer, so that this rank holds none of its tokens.
inline int& unheard(const Call& call, int peer) { return start_of(call, sources_of(call) + 2, peer); }

// These ordinals count the earlier tokens of the source.

inline int compact_row(const Call& call, int source, int peer, int ordinal) {
  return start_of(call, source, peer) + ordinal;
}
inline int expanded_row(const Call& call, int source, int expert, int ordinal) {
  return block_of(call, expert) + start_of(call, source, call.peers + expert) + ordinal;
}

/// One column of one of this rank's tokens.
struct Route {
  int peer;  // -1 if the column selects nothing on this node.
  int expert;
  int last;
  int peer_ordinal;
  int expert_ordinal;
};

inline Route route_of(const Call& call, int lane, int position, int column) {
  const Choice choice = call.choices[(Offset{lane} * call.tokens + position) * topk_of(call) + column];
  if (choice.expert < 0) return {-1, -1, -1, 0, 0};
  const int peer = choice.expert / local_experts(call);
  const int* const earlier = tile_of(call, lane, position / tile_tokens);
  return {peer, choice.expert, choice.last, earlier[peer] + choice.peer_ordinal,
          earlier[call.peers + choice.expert] + choice.expert_ordinal};
}

/// The route's row at its peer.
inline Offset row_of(const Call& call, int lane, const Route& route) {
  const int source = lane * call.peers + call.peer;
  return call.shape.expanded != 0 ? expanded_row(call, source, route.expert, route.expert_ordinal)
                                  : compact_row(call, source, route.peer, route.peer_ordinal);
}

}  // namespace pagewell::ep
