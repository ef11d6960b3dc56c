// What every step is given. This folder is compiled twice, by the C++ compiler for the CPU and by NVRTC for the GPU, so
// it uses no library.
//
// The ranks of one node are *peers*. A rank carries one *lane* of tokens for each node: its own, and those that it
// forwards. Lane `n` of peer `p` is *source* `n * peers + p`, which is the rank that the tokens came from. A *bin* is
// something that tokens are counted for: first the peers, then the node's experts. A call that does not fit in the
// buffer takes several *rounds*.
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
  logfmt_combine,
  engram_fetch,  // Only told to other nodes. No step of an exchange has it.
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

/// In host memory. The device writes it.
struct Report {
  Fault fault;
  unsigned concluded;  // The low half of the last ticket whose rows no peer can reach.
  unsigned faulted;    // Set once `fault` is whole.
  unsigned planned;    // Set once the rest is.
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

/// The step of one block that follows a wider one, in the same launch where that can be. Only `count` has `plan`.
enum class Closing : unsigned char { none, signal, wait, conclude, plan };

/// The argument of every step.
struct Call {
  Shape shape;

  // The exchange sets these.
  int peer, peers, node, nodes;
  int rank_experts, node_experts;  // See `divide_experts`.
  char* window;
  Offset staging_bytes;
  Report* report;
  Offset timeout;  // Nanoseconds.
  int masks_late;  // A late peer is masked, and is no fault. For low-latency calls within one node.
  int routing;     // The signal carries counts.
  int meetings;    // Whole ones, for the step that waits. With none, another step has sent the signal.
  Closing closing;
  int direct;
  Offset place;
  char* own_rows;  // Its dispatch output or combine input, which its own tokens use with no staging. Or null.
  Offset ticket;   // Zero unless the host must learn when the call has concluded.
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
  int keeps_ids;
  void* kept_ids;  // A copy of `ids`.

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
inline bool masks_late(const Call&) { return PAGEWELL_MASKS_LATE; }
#else
inline constexpr int most_columns = most_topk;
inline int topk_of(const Call& call) { return call.shape.topk; }
inline int row_bytes_of(const Call& call) { return call.shape.row_bytes; }
inline bool masks_late(const Call& call) { return call.masks_late != 0; }
#endif

template <class Number>
constexpr Number least(Number a, Number b) {
  return b < a ? b : a;
}
constexpr int covering(int size, int unit) { return (size + unit - 1) / unit; }

inline bool is_low_latency(const Call& call) { return call.shape.verb >= Verb::low_latency_dispatch; }
inline int sources_of(const Call& call) { return call.nodes * call.peers; }
inline int rank_of(const Call& call, int peer) { return call.node * call.peers + peer; }
/// For the host, once it has set the shape and the ranks. A GPU takes some thirty instructions to divide.
inline void divide_experts(Call& call) {
  call.rank_experts = call.shape.experts / sources_of(call);
  call.node_experts = call.shape.experts / call.nodes;
}
inline int local_experts(const Call& call) { return call.rank_experts; }
inline int node_experts(const Call& call) { return call.node_experts; }
inline int bins_of(const Call& call) { return call.peers + node_experts(call); }
inline int tiles_of(const Call& call) { return covering(call.tokens, tile_tokens); }
inline int parts_of(const Call& call) { return covering(row_bytes_of(call), call.part_bytes); }

inline Offset id_at(const Call& call, Offset index) {
  return call.id_bytes == 8 ? static_cast<const Offset*>(call.ids)[index] : static_cast<const int*>(call.ids)[index];
}

inline void set_id(const Call& call, void* ids, Offset index, Offset id) {
  if (call.id_bytes == 8) {
    static_cast<Offset*>(ids)[index] = id;
  } else {
    static_cast<int*>(ids)[index] = static_cast<int>(id);
  }
}

/// Rows come in blocks, each stored column by column. Blocks of one row are plain row-major order.
inline int& scale_at(const Call& call, Offset row, int column) {
  Offset within = row;
  if (row >= call.scale_block)
    within = call.scale_block == 1 ? 0 : static_cast<int>(row) % static_cast<int>(call.scale_block);
  return call.out_scales[(row - within) * call.shape.scales + column * call.scale_block + within];
}

}  // namespace pagewell::ep
