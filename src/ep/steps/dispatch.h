// Dispatch. A row goes straight to its place in a peer's output if the peer has announced one or is this rank, and else
// once to the peer's staging. Its record always goes to staging.
#pragma once

#include "ep/steps/routing.h"
#include "ep/steps/rows.h"

namespace pagewell::ep {

inline int record_field(const Call& call, int lane, int position, int field) {
  const Offset token = Offset{lane} * call.tokens + position;
  if (field >= record_scales(call)) {
    return call.scales[token * call.scale_row_stride + (field - record_scales(call)) * call.scale_column_stride];
  }
  if (field >= record_weights(call)) {
    return call.shape.weighted != 0 ? call.weights[token * topk_of(call) + field - record_weights(call)] : 0;
  }
  if (field == 1) return position * topk_of(call);  // `send_rows` adds the column.
  if (field == 0) return call.origins != nullptr ? call.origins[token] : position;
  const Route route = route_of(call, lane, position, (field - record_experts(call)) % topk_of(call));
  return field < record_ordinals(call) ? route.expert : route.expert_ordinal;
}

inline void send_rows(const Call& call) {
  PAGEWELL_BLOCK_SHARED char* all_rows[block_warps][most_columns];
  PAGEWELL_BLOCK_SHARED int* all_records[block_warps][most_columns];
  char** const rows = all_rows[block_warp()];
  int** const records = all_records[block_warp()];
  const Control& control = control_in(call.window);
  if (control.failed != 0) return;
  const int parts = parts_of(call);

  for (Items items{call, Offset{call.nodes} * call.tokens * parts}; items.more(); items.next()) {
    const Offset item = items.at();
    const int token = static_cast<int>(item / parts);
    const int part = static_cast<int>(item - Offset{token} * parts);
    const int lane = token / call.tokens;
    const int position = token % call.tokens;

    sync_warp();
    for (int column = warp_thread(); column < topk_of(call); column += warp_size) {
      const Route route = route_of(call, lane, position, column);
      rows[column] = nullptr;
      records[column] = nullptr;
      if (route.peer < 0 || control.masked[route.peer] != 0) continue;
      if (route.peer_ordinal < call.first || route.peer_ordinal >= call.first + call.chunk) continue;
      char* const place = place_of(call, route.peer);
      if (column == route.last) {
        char* const share = share_in(call, staging_in(call, control.windows[route.peer], control.epoch + 1), call.peer);
        const Offset slot = dispatch_slot(call, lane * call.peers + call.peer, route.peer_ordinal);
        records[column] = record_in(call, share, slot);
        rows[column] = share + slot * row_bytes_of(call);
      }
      if (place != nullptr && (column == route.last || call.shape.expanded != 0)) {
        rows[column] = place + row_of(call, lane, route) * row_bytes_of(call);
      }
    }
    sync_warp();

    bool wanted = false;
    for (int column = 0; column < topk_of(call); ++column) wanted |= records[column] != nullptr;
    if (!wanted) continue;
    spread(call, call.x + Offset{token} * row_bytes_of(call), rows, topk_of(call), part_of(call, part));
    for (int field = warp_thread(); part == 0 && field < record_size(call); field += warp_size) {
      const int value = record_field(call, lane, position, field);
      for (int column = 0; column < topk_of(call); ++column) {
        if (records[column] != nullptr) records[column][field] = field == 1 ? value + column : value;
      }
    }
  }
}

/// A token in this rank's staging.
struct Arrival {
  int source;
  int row;  // In the compact layout.
  const int* record;
  const char* data;
};

/// Calls `visit(arrival, piece)` for this worker's share of the round's arrivals, each cut in `pieces`. `starts`
/// has each source's first row, and then the end.
template <class Visit>
void for_each_arrival(const Call& call, const int* starts, int pieces, Offset worker, Offset workers,
                      const Visit& visit) {
  char* const staging = staging_in(call, call.window, control_in(call.window).epoch);
  const int sources = sources_of(call);
  for (Offset item = worker; item < Offset{starts[sources]} * pieces; item += workers) {
    const int row = static_cast<int>(item / pieces);
    int source = 0;
    for (int beyond = sources; beyond - source > 1;) {
      const int middle = (source + beyond) / 2;
      const bool reached = starts[middle] <= row;
      source = reached ? middle : source;
      beyond = reached ? beyond : middle;
    }
    const int ordinal = row - starts[source];
    if (ordinal < call.first || ordinal - call.first >= call.chunk) continue;
    char* const share = share_in(call, staging, source);
    const Offset slot = dispatch_slot(call, source, ordinal);
    visit(Arrival{source, row, record_in(call, share, slot), share + slot * row_bytes_of(call)},
          static_cast<int>(item - Offset{row} * pieces));
  }
}

/// The column's expert among this rank's, or -1.
inline int own_expert(const Call& call, const Arrival& arrival, int column) {
  const int expert = arrival.record[record_experts(call) + column] - call.peer * local_experts(call);
  return expert >= 0 && expert < local_experts(call) ? expert : -1;
}

/// The column's row in this rank's expanded layout, or -1.
inline int own_row(const Call& call, const Arrival& arrival, int column) {
  if (own_expert(call, arrival, column) < 0) return -1;
  return expanded_row(call, arrival.source, arrival.record[record_experts(call) + column],
                      arrival.record[record_ordinals(call) + column]);
}

/// A bit for each of this node's first 32 ranks that the token goes to.
inline int chosen_peers(const Call& call, const Arrival& arrival) {
  unsigned peers = 0;
  for (int column = 0; column < topk_of(call); ++column) {
    const int expert = arrival.record[record_experts(call) + column];
    if (expert >= 0 && expert / local_experts(call) < 32) peers |= 1U << expert / local_experts(call);
  }
  return static_cast<int>(peers);
}

inline void receive_column(const Call& call, const Arrival& arrival, int column) {
  const int topk = topk_of(call);
  const int expert = own_expert(call, arrival, column);
  const int row = call.shape.expanded != 0 ? own_row(call, arrival, column) : expert;
  const int weight = arrival.record[record_weights(call) + column];
  const int origin = arrival.record[0];
  const int position = arrival.record[1] / topk;
  const int last = arrival.record[1] % topk;

  const Offset cell = Offset{arrival.row} * topk + column;
  if (call.out_ids != nullptr) set_id(call, call.out_ids, cell, expert);
  if (call.out_weights != nullptr && call.shape.expanded == 0) {
    call.out_weights[cell] = call.shape.legacy != 0 && expert < 0 ? 0 : weight;
  } else if (call.out_weights != nullptr && row >= 0) {
    call.out_weights[row] = weight;
  }
  if (call.sources != nullptr && row >= 0) call.sources[row] = origin;

  const auto describe = [&](int* table, int first, int second, int own) {
    if (table == nullptr) return;
    int* const entry = table + Offset{arrival.row} * (topk + 2);
    entry[2 + column] = own;
    if (column != 0) return;
    entry[0] = first;
    entry[1] = second;
  };
  describe(call.held, arrival.source, position, row);
  if (call.shape.legacy != 0) {  // DeepEP's first buffer names a row's token on one node, and its node on several.
    const int peers = column == 0 && call.nodes > 1 ? chosen_peers(call, arrival) : 0;
    describe(call.metadata, call.nodes > 1 ? arrival.source / call.peers : origin, peers, -1);
  } else if (call.metadata != nullptr) {
    describe(call.metadata, arrival.source * call.shape.max_tokens + origin, arrival.source * topk + last,
             call.shape.expanded != 0 ? row : -1);
  }
}

/// With one warp. `rows` are the arrival's in the output, or -1.
inline void receive_scales(const Call& call, const Arrival& arrival, const int* rows, int count) {
  for (int index = warp_thread(); index < call.shape.scales; index += warp_size) {
    const int scale = arrival.record[record_scales(call) + index];
    for (int column = 0; column < count; ++column) {
      if (rows[column] >= 0) scale_at(call, rows[column], index) = scale;
    }
  }
}

/// Rows past the received ones must not pass for tokens.
inline void mark_tail(const Call& call, Offset received) {
  const int topk = topk_of(call);
  for (Offset cell = received * topk + grid_thread(); call.out_ids != nullptr && cell < Offset{call.rows} * topk;
       cell += grid_size()) {
    set_id(call, call.out_ids, cell, -1);
  }
  for (Offset cell = received * (topk + 2) + grid_thread();
       call.metadata != nullptr && cell < Offset{call.rows} * (topk + 2); cell += grid_size()) {
    call.metadata[cell] = -1;
  }
}

inline void zero_padding(const Call& call) {
  const Offset most = call.shape.alignment - 1;
  for (Offset item = grid_warp(); item < local_experts(call) * most; item += grid_warps()) {
    const int expert = call.peer * local_experts(call) + static_cast<int>(item / most);
    const int count = total_of(call, call.peers + expert);
    if (count + item % most >= aligned(call, count)) continue;
    const Offset row = block_of(call, expert) + count + item % most;
    char* const target = call.out + row * row_bytes_of(call);
    spread(call, nullptr, &target, 1, {0, row_bytes_of(call)});
    for (int index = warp_thread(); index < call.shape.scales; index += warp_size) scale_at(call, row, index) = 0;
    if (call.out_weights != nullptr && warp_thread() == 0) call.out_weights[row] = 0;
  }
}

inline void receive(const Call& call) {
  PAGEWELL_BLOCK_SHARED int all_rows[block_warps][most_columns];
  PAGEWELL_BLOCK_SHARED char* all_targets[block_warps][most_columns];
  PAGEWELL_BLOCK_SHARED int starts[most_ranks + 1];
  int* const rows = all_rows[block_warp()];
  char** const targets = all_targets[block_warp()];
  for (int source = block_thread(); source <= sources_of(call); source += block_size()) {
    starts[source] = start_of(call, source, call.peer);
  }
  sync_block();
  if (control_in(call.window).failed != 0) {
    mark_tail(call, 0);
    return;
  }
  if (call.first == 0) mark_tail(call, starts[sources_of(call)]);
  if (call.first == 0 && call.zero_padding != 0) zero_padding(call);

  // The last threads start on these, and the first on the rows, so that a small call does both at once.
  const Offset worker = (Offset{grid_blocks()} - 1 - grid_block()) * block_size() + block_thread();
  for_each_arrival(call, starts, topk_of(call), worker, grid_size(),
                   [&](const Arrival& arrival, int column) { receive_column(call, arrival, column); });

  const int parts = call.direct != 0 ? 0 : parts_of(call);
  const int pieces = parts + (call.shape.scales != 0 ? 1 : 0);
  for_each_arrival(call, starts, pieces, grid_warp(), grid_warps(), [&](const Arrival& arrival, int piece) {
    const int count = call.shape.expanded != 0 ? topk_of(call) : 1;
    sync_warp();
    for (int column = warp_thread(); column < count; column += warp_size) {
      const int row = rows[column] = call.shape.expanded != 0 ? own_row(call, arrival, column) : arrival.row;
      targets[column] = row < 0 ? nullptr : call.out + Offset{row} * row_bytes_of(call);
    }
    sync_warp();
    if (piece >= parts) {
      receive_scales(call, arrival, rows, count);
    } else if (!in_place_for(call, arrival.source % call.peers)) {
      spread(call, arrival.data, targets, count, part_of(call, piece));
    }
  });
}

}  // namespace pagewell::ep
