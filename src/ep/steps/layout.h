// Where everything lies in a *window*, the memory that a rank's peers map: a `Control`, the peers' counts, then the
// *staging* area.
#pragma once

#include "ep/steps/call.h"

namespace pagewell::ep {

/// What a peer says with each signal.
struct Header {
  Shape shape;
  Fault fault;
  unsigned epoch;
  int tokens;    // In each lane.
  int direct;    // Its dispatch output or combine input is at `place`, where peers can reach it.
  Offset place;  // From the start of its window.
};

struct Control {
  int masked[most_peers];     // Peers that this rank neither waits for nor sends to.
  char* windows[most_peers];  // Here and not in `Call`, so that they can move under a captured graph.
  unsigned epoch;             // Signals sent so far.
  unsigned begun;             // With `masks_late`, the epoch of the newest call. Earlier ones have read everything.
  unsigned finished;          // For `finishes_last`. Zero between steps.
  unsigned drawn;             // For `Items`. Zero between steps.
  int failed;                 // While it is set, steps touch no peer.
  Fault own;                  // Found in this rank's input, for the next signal.
  // Peers write the rest, and the counts. No peer can be two signals ahead, so two of each are enough.
  unsigned arrived[most_peers];
  Header headers[2][most_peers];
};

inline constexpr Offset most_counts = most_experts + most_ranks;  // Of one peer: lanes times bins.

constexpr Offset staging_start(int peers) {
  return (Offset{sizeof(Control)} + most_counts * 2 * 4 * peers + 4095) / 4096 * 4096;
}

inline Control& control_in(char* window) { return *reinterpret_cast<Control*>(window); }

inline int* counts_in(char* window, unsigned epoch, int peer) {
  return reinterpret_cast<int*>(window + sizeof(Control)) + (peer * 2 + static_cast<int>(epoch % 2)) * most_counts;
}

/// A masked peer may only be slow, and write at any time, in the layout of a call that is long over. So where peers are
/// masked, each writes to a *share* of the staging that is its own, and that nobody reads while it is masked.
inline int shares_of(const Call& call) { return masks_late(call) ? call.peers : 1; }

/// Of one share. A low-latency call sends without asking, so it alternates between two halves.
inline Offset room_of(const Call& call) {
  return is_low_latency(call) ? call.staging_bytes / (Offset{256} * shares_of(call)) * 128 : call.staging_bytes;
}

/// For what is announced by the signal of `epoch`.
inline char* staging_in(const Call& call, char* window, unsigned epoch) {
  return window + staging_start(call.peers) + (is_low_latency(call) ? epoch % 2 * room_of(call) * shares_of(call) : 0);
}

inline char* share_in(const Call& call, char* staging, int writer) {
  return masks_late(call) ? staging + writer * room_of(call) : staging;
}

/// Whether the rows that this rank holds for a peer's tokens skip the staging.
inline bool in_place_for(const Call& call, int peer) {
  return call.direct != 0 || (peer == call.peer && call.own_rows != nullptr);
}

/// Where this rank sees a peer's own rows, going by the last signal. Null if they go through staging.
inline char* place_of(const Call& call, int peer) {
  if (peer == call.peer && call.own_rows != nullptr) return call.own_rows;
  const Control& control = control_in(call.window);
  const Header& header = control.headers[control.epoch % 2][peer];
  return is_low_latency(call) || header.direct == 0 ? nullptr : control.windows[peer] + header.place;
}

// A share in dispatch: [sources][chunk] rows, then as many records. A record is the token's index at its source, its
// position in the lane times top-k plus the last column that goes to the receiver, and then these.

inline int record_experts(const Call& /*call*/) { return 2; }
inline int record_ordinals(const Call& call) { return 2 + topk_of(call); }
inline int record_weights(const Call& call) { return 2 + 2 * topk_of(call); }
inline int record_scales(const Call& call) { return 2 + 3 * topk_of(call); }
inline int record_size(const Call& call) { return record_scales(call) + call.shape.scales; }

inline int sources_a_share(const Call& call) { return sources_of(call) / shares_of(call); }

inline Offset dispatch_bytes_a_token(const Call& call) {
  return (row_bytes_of(call) + Offset{4} * record_size(call)) * sources_a_share(call);
}
inline Offset dispatch_slot(const Call& call, int source, int ordinal) {
  return Offset{source / shares_of(call)} * call.chunk + ordinal - call.first;
}
inline int* record_in(const Call& call, char* share, Offset slot) {
  char* const records = share + Offset{sources_a_share(call)} * call.chunk * row_bytes_of(call);
  return reinterpret_cast<int*>(records) + slot * record_size(call);
}

// A share in combine: [lanes][chunk][terms] rows, then `topk` weights for each. A token's terms are told apart by their
// column, unless there are fewer *holders*: peers, or in one peer's own share its experts.

inline int holders_of(const Call& call) { return masks_late(call) ? local_experts(call) : call.peers; }
inline bool terms_by_column(const Call& call) {
  return (call.shape.per_choice != 0 && !masks_late(call)) || topk_of(call) <= holders_of(call);
}
inline int terms_a_token(const Call& call) { return terms_by_column(call) ? topk_of(call) : holders_of(call); }

inline Offset combine_bytes_a_token(const Call& call) {
  return Offset{row_bytes_of(call) + call.shape.weighted * 4 * topk_of(call)} * terms_a_token(call) * call.nodes;
}
inline Offset combine_slot(const Call& call, int lane, int position, int column, int holder) {
  return (Offset{lane} * call.chunk + position - call.first) * terms_a_token(call) +
         (terms_by_column(call) ? column : holder);
}
inline int* weights_in(const Call& call, char* share, Offset slot) {
  char* const weights = share + Offset{call.nodes} * call.chunk * terms_a_token(call) * row_bytes_of(call);
  return reinterpret_cast<int*>(weights) + slot * topk_of(call);
}

}  // namespace pagewell::ep
