// Where everything lies. This folder is compiled twice, by the C++ compiler for the CPU and by NVRTC for the GPU, so it
// uses no library.
//
// The ranks of one node are *peers*. Each has a *window* that the others map: a `Control`, the peers' counts, then the
// *staging* area. A rank carries one *lane* of tokens for each node: its own, and those that it forwards. Lane `n` of
// peer `p` is *source* `n * peers + p`, which is the rank that the tokens came from. A *bin* is something that tokens
// are counted for: first the peers, then the node's experts. A call that does not fit in staging takes several
// *rounds*.
#pragma once

namespace pagewell::ep {

using Offset = long long;

inline constexpr int most_ranks = 1024;
inline constexpr int most_peers = 64;
inline constexpr int most_experts = 2048;
inline constexpr int most_topk = 32;
inline constexpr int tile_tokens = 128;  // They are counted together.
inline constexpr int scale_channels = 128;

enum class Verb : int {  // NOLINT(performance-enum-size): `Shape` is compared as an array of ints.
  barrier,
  dispatch,
  synced_dispatch,
  cached_dispatch,
  combine,
  low_latency_dispatch,
  low_latency_combine,
};

/// What the ranks must agree on.
struct Shape {
  Verb verb;
  int experts;
  int topk;
  int row_bytes;
  int scales;      // 4-byte elements a row.
  int max_rows;    // Of the compact layout, if it is sized before the counts are known.
  int max_tokens;  // Zero while a legacy dispatch has yet to learn it.
  int alignment;
  int expanded;
  int weighted;    // Weights travel with the rows.
  int legacy;      // Other ranks' weights arrive as zeroes, and sums go by ascending rank.
  int per_choice;  // An expanded combine does not add a rank's rows first.
  int separate;    // Combine adds nothing across ranks: term k of token t is output row t * topk + k.
  int routed_at;   // The epoch of the handle's dispatch. The device fills it in.
};
inline constexpr int shape_fields = sizeof(Shape) / sizeof(int);

inline int field_of(const Shape& shape, int field) { return reinterpret_cast<const int*>(&shape)[field]; }

struct Fault {
  enum Kind : int {  // NOLINT(performance-enum-size): it is claimed atomically.
    none,
    bad_expert,
    repeated_expert,
    disagreement,
    overflow,
    out_of_step,  // From here on, the ranks do not fail at one epoch.
    abandoned,
    late,
  };

  int kind;
  int rank;      // At fault.
  int witness;   // The rank that saw a disagreement.
  int where;     // A token, or a field of `Shape`.
  Offset found;  // For `late`, a bit for each late peer.
  Offset expected;
};

inline Fault compare_shapes(const Shape& mine, int me, const Shape& theirs, int them) {
  Fault fault{};
  for (int field = shape_fields - 1; field >= 0; --field) {
    if (field_of(mine, field) == field_of(theirs, field)) continue;
    fault = {Fault::disagreement, them, me, field, field_of(theirs, field), field_of(mine, field)};
  }
  return fault;
}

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
  int failed;                 // While it is set, steps touch no peer.
  Fault own;                  // Found in this rank's input, for the next signal.
  // Peers write the rest, and the counts. No peer can be two signals ahead, so two of each are enough.
  unsigned arrived[most_peers];
  Header headers[2][most_peers];
};

/// In host memory. The device writes it.
struct Report {
  Fault fault;
  unsigned faulted;  // Set once `fault` is whole.
  unsigned planned;  // Set once the rest is.
  int max_tokens;
  int received;
  int counts[most_experts];
};

/// One column of one token. The ordinals count the earlier tokens of its tile that go the same way.
struct alignas(16) Choice {
  int expert;  // Among the node's, or -1.
  int last;    // The last column that goes to the same peer.
  int peer_ordinal;
  int expert_ordinal;
};

/// The argument of every step.
struct Call {
  Shape shape;

  // The exchange sets these.
  int peer, peers, node, nodes;
  char* window;
  Offset staging_bytes;
  Report* report;
  Offset timeout;  // Nanoseconds.
  int masks_late;  // A late peer is masked, and is no fault.
  int routing;     // The signal carries counts.
  int direct;
  Offset place;
  Fault refusal;
  int first, chunk;  // The round: ordinals in dispatch, and positions in a lane in combine.
  int part_bytes;    // Of a row, for one warp at a time.

  // Inputs
  int tokens;  // In each lane.
  const char* x;
  const int* scales;
  Offset scale_row_stride, scale_column_stride;
  const void* ids;
  int id_bytes;
  const int* weights;  // The bits of floats, like all weights here.
  const int* origins;  // Each token's index at its source. Null if that is its position in the lane.
  const char* first_bias;
  const char* second_bias;
  const int* terms;  // For `total`: the rows of `x` to add for each token, or -1.
  int round_scales, pack_scales;

  // The routing, which a handle keeps
  Choice* choices;  // [lanes * tokens][topk], followed by the tiles' counts.
  int* starts;      // See `start_of`.
  int* held;  // [rows][topk + 2]: source, position in its lane, and for each column -1 or its expanded row (or expert).

  // Outputs. Those that are not wanted are null.
  char* out;
  int* out_scales;
  Offset scale_block;  // See `scale_at`.
  void* out_ids;
  int* out_weights;
  int rows;  // Of the compact layout.
  int zero_padding;
  int* metadata;
  int* rank_sums;
  int rank_groups;
  int* expert_sums;
  int* expert_counts;
  int* statistics;
  int* sources;    // Low latency: each row's token.
  Offset* ranges;  // Low latency: [experts][sources].
  Offset* waited;  // For each rank.
};

#ifdef __CUDACC_RTC__
inline constexpr int most_columns = PAGEWELL_TOPK;
inline int topk_of(const Call&) { return PAGEWELL_TOPK; }
inline int row_bytes_of(const Call&) { return PAGEWELL_ROW_BYTES; }
#else
inline constexpr int most_columns = most_topk;
inline int topk_of(const Call& call) { return call.shape.topk; }
inline int row_bytes_of(const Call& call) { return call.shape.row_bytes; }
#endif

template <class Number>
constexpr Number least(Number a, Number b) {
  return b < a ? b : a;
}
constexpr int covering(int size, int unit) { return (size + unit - 1) / unit; }

inline bool is_low_latency(const Call& call) { return call.shape.verb >= Verb::low_latency_dispatch; }
inline int sources_of(const Call& call) { return call.nodes * call.peers; }
inline int rank_of(const Call& call, int peer) { return call.node * call.peers + peer; }
inline int local_experts(const Call& call) { return call.shape.experts / sources_of(call); }
inline int node_experts(const Call& call) { return call.shape.experts / call.nodes; }
inline int bins_of(const Call& call) { return call.peers + node_experts(call); }
inline int tiles_of(const Call& call) { return covering(call.tokens, tile_tokens); }
inline int parts_of(const Call& call) { return covering(row_bytes_of(call), call.part_bytes); }

inline Offset id_at(const Call& call, Offset index) {
  return call.id_bytes == 8 ? static_cast<const Offset*>(call.ids)[index] : static_cast<const int*>(call.ids)[index];
}

/// Rows come in blocks, each stored column by column. Blocks of one row are plain row-major order.
inline int& scale_at(const Call& call, Offset row, int column) {
  const Offset within = row % call.scale_block;
  return call.out_scales[(row - within) * call.shape.scales + column * call.scale_block + within];
}

// The window

inline constexpr Offset most_counts = most_experts + most_ranks;  // Of one peer: lanes times bins.

constexpr Offset staging_start(int peers) {
  return (Offset{sizeof(Control)} + most_counts * 2 * 4 * peers + 4095) / 4096 * 4096;
}

inline Control& control_in(char* window) { return *reinterpret_cast<Control*>(window); }

inline int* counts_in(char* window, unsigned epoch, int peer) {
  return reinterpret_cast<int*>(window + sizeof(Control)) + (peer * 2 + static_cast<int>(epoch % 2)) * most_counts;
}

/// A low-latency call sends without asking, so it alternates between two halves.
inline Offset room_of(const Call& call) {
  return is_low_latency(call) ? call.staging_bytes / 256 * 128 : call.staging_bytes;
}

/// For what is announced by the signal of `epoch`.
inline char* staging_in(const Call& call, char* window, unsigned epoch) {
  return window + staging_start(call.peers) + (is_low_latency(call) ? epoch % 2 * room_of(call) : 0);
}

/// Where this rank sees a peer's own rows, going by the last signal. Null if they go through staging.
inline char* place_of(const Call& call, int peer) {
  const Control& control = control_in(call.window);
  const Header& header = control.headers[control.epoch % 2][peer];
  return is_low_latency(call) || header.direct == 0 ? nullptr : control.windows[peer] + header.place;
}

// Staging in dispatch: [sources][chunk] rows, then as many records. A record is the token's index at its source, its
// position in the lane, and then these.

inline int record_experts(const Call& /*call*/) { return 2; }
inline int record_ordinals(const Call& call) { return 2 + topk_of(call); }
inline int record_weights(const Call& call) { return 2 + 2 * topk_of(call); }
inline int record_scales(const Call& call) { return 2 + 3 * topk_of(call); }
inline int record_size(const Call& call) { return record_scales(call) + call.shape.scales; }

inline Offset dispatch_bytes_a_token(const Call& call) {
  return (row_bytes_of(call) + Offset{4} * record_size(call)) * sources_of(call);
}
inline Offset dispatch_slot(const Call& call, int source, int ordinal) {
  return Offset{source} * call.chunk + ordinal - call.first;
}
inline int* record_in(const Call& call, char* staging, Offset slot) {
  char* const records = staging + Offset{sources_of(call)} * call.chunk * row_bytes_of(call);
  return reinterpret_cast<int*>(records) + slot * record_size(call);
}

// Staging in combine: [lanes][chunk][terms] rows, then `topk` weights for each.

inline bool terms_by_column(const Call& call) { return call.shape.per_choice != 0 || topk_of(call) <= call.peers; }
inline int terms_a_token(const Call& call) { return terms_by_column(call) ? topk_of(call) : call.peers; }

inline Offset combine_bytes_a_token(const Call& call) {
  return Offset{row_bytes_of(call) + call.shape.weighted * 4 * topk_of(call)} * terms_a_token(call) * call.nodes;
}
inline Offset combine_slot(const Call& call, int lane, int position, int column, int holder) {
  return (Offset{lane} * call.chunk + position - call.first) * terms_a_token(call) +
         (terms_by_column(call) ? column : holder);
}
inline int* weights_in(const Call& call, char* staging, Offset slot) {
  char* const weights = staging + Offset{call.nodes} * call.chunk * terms_a_token(call) * row_bytes_of(call);
  return reinterpret_cast<int*>(weights) + slot * topk_of(call);
}

// The routing

inline Offset choices_of(const Call& call) { return Offset{call.nodes} * call.tokens * topk_of(call); }
/// In ints.
inline Offset choices_size(const Call& call) {
  return choices_of(call) * 4 + Offset{call.nodes} * tiles_of(call) * bins_of(call);
}

/// For each bin: first the tile's count, and once signalled, the count of the lane's earlier tiles.
inline int* tile_of(const Call& call, int lane, int tile) {
  return reinterpret_cast<int*>(call.choices + choices_of(call)) +
         (Offset{lane} * tiles_of(call) + tile) * bins_of(call);
}

/// `starts` is [sources + 2][bins]. This is how many tokens of lower sources go to the bin.
inline int& start_of(const Call& call, int source, int bin) { return call.starts[source * bins_of(call) + bin]; }
inline int total_of(const Call& call, int bin) { return start_of(call, sources_of(call), bin); }
inline int& routed_at(const Call& call) { return start_of(call, sources_of(call) + 1, 0); }
/// The first row of one of the node's experts, in its peer's expanded layout.
inline int& block_of(const Call& call, int expert) { return start_of(call, sources_of(call) + 1, call.peers + expert); }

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
