// Combine. A peer that has announced a place is read there, and so is this rank itself. Any other pushes its rows to
// the staging of the peer that sent the token. Weights are always pushed.
#pragma once

#include "ep/steps/rows.h"

namespace pagewell::ep {

inline void push_weights(const Call& call, Offset row, const int* own_rows, int* to) {
  for (int column = warp_thread(); column < topk_of(call); column += warp_size) {
    if (call.shape.expanded == 0) {
      to[column] = call.weights[row * topk_of(call) + column];
    } else {
      to[column] = own_rows[column] < 0 ? 0 : call.weights[own_rows[column]];
    }
  }
}

inline void push_rows(const Call& call) {
  PAGEWELL_BLOCK_SHARED Terms all_terms[block_warps];
  Terms& terms = all_terms[block_warp()];
  const Control& control = control_in(call.window);
  if (control.failed != 0) return;
  const int topk = topk_of(call);
  const int parts = call.direct != 0 ? 1 : parts_of(call);
  const Offset items = Offset{total_of(call, call.peer)} * parts;

  for (Offset item = grid_warp(); item < items; item += grid_warps()) {
    const Offset row = item / parts;
    const Part part = part_of(call, static_cast<int>(item - row * parts));
    const int* const held = call.held + row * (topk + 2);
    const int* const own_rows = held + 2;
    const int peer = held[0] % call.peers;
    const int lane = held[0] / call.peers;
    const int position = held[1];
    if (position < call.first || position >= call.first + call.chunk || control.masked[peer] != 0) continue;
    int last = 0;
    for (int column = 0; column < topk; ++column) last = own_rows[column] >= 0 ? column : last;

    char* const share = share_in(call, staging_in(call, control.windows[peer], control.epoch + 1), call.peer);
    const auto slot = [&](int column) {
      const int holder = masks_late(call) ? own_rows[column] / call.shape.max_rows : call.peer;
      return combine_slot(call, lane, position, column, holder);
    };
    const auto copy = [&](Offset from, int column) {
      char* const target = share + slot(column) * row_bytes_of(call);
      spread(call, call.x + from * row_bytes_of(call), &target, 1, part);
    };
    if (call.shape.weighted != 0 && part.begin == 0) {
      push_weights(call, row, own_rows, weights_in(call, share, slot(last)));
    }
    if (in_place_for(call, peer)) continue;

    if (call.shape.expanded == 0) {
      copy(row, last);
    } else if (call.shape.per_choice != 0) {
      for (int column = 0; column <= last; ++column) {
        if (own_rows[column] >= 0) copy(own_rows[column], column);
      }
    } else {
      list_rows(call, own_rows, nullptr, terms);
      add_up<Sum::plain>(terms, {nullptr, nullptr}, share + slot(last) * row_bytes_of(call), part);
    }
  }
}

/// A token's terms while they are put in order.
struct Gathering {
  Terms terms;
  const char* rows[most_columns];  // By column, like the next two.
  int keys[most_columns];
  bool closes[most_columns];
};

/// The low-latency combine is given ids again. Returns the column in which they were dispatched, or -1.
inline int dispatched_column(const Call& call, Offset token, int column) {
  if (call.ids == nullptr) return column;
  const Offset id = id_at(call, token * topk_of(call) + column);
  int found = -1;
  for (int other = 0; id >= 0 && other < topk_of(call); ++other) {
    if (call.choices[token * topk_of(call) + other].expert == id) found = other;
  }
  return found;
}

/// Lists a token's terms: all of them, or with `only` those that stand at that column.
inline void gather(const Call& call, int lane, int position, int only, Gathering& found) {
  const Control& control = control_in(call.window);
  char* const staging = staging_in(call, call.window, control.epoch);
  const int topk = topk_of(call);
  const Offset token = Offset{lane} * call.tokens + position;
  const bool per_choice = call.shape.per_choice != 0;
  constexpr int absent = most_peers * most_topk;  // Above the key of every term.

  sync_warp();
  for (int column = warp_thread(); column < topk; column += warp_size) {
    found.rows[column] = nullptr;
    found.keys[column] = absent + column;
    const int sent = dispatched_column(call, token, column);
    if (sent < 0) continue;
    const Route route = route_of(call, lane, position, sent);
    if (route.peer < 0 || control.masked[route.peer] != 0) continue;
    const int stands_at = per_choice ? column : route.last;
    if (only >= 0 && stands_at != only) continue;

    const char* const place = place_of(call, route.peer);
    if (column != stands_at && (place == nullptr || call.shape.expanded == 0)) continue;
    const char* const share = share_in(call, staging, route.peer);
    const int holder = masks_late(call) ? route.expert % local_experts(call) : route.peer;
    found.rows[column] = place != nullptr
                             ? place + row_of(call, lane, route) * row_bytes_of(call)
                             : share + combine_slot(call, lane, position, sent, holder) * row_bytes_of(call);
    found.keys[column] = (call.shape.legacy != 0 ? route.peer : stands_at) * most_topk + column;
    found.closes[column] = column == stands_at;
  }
  sync_warp();
  for (int column = warp_thread(); column < topk; column += warp_size) {
    int term = 0;
    for (int other = 0; other < topk; ++other) term += found.keys[other] < found.keys[column] ? 1 : 0;
    if (column == 0) {
      int count = 0;
      for (int other = 0; other < topk; ++other) count += found.keys[other] < absent ? 1 : 0;
      found.terms.count = count;
    }
    if (found.rows[column] == nullptr) continue;
    found.terms.rows[term] = found.rows[column];
    found.terms.closes[term] = found.closes[column];
    if (is_low_latency(call) && call.weights != nullptr) {
      found.terms.weights[term] = float_of(static_cast<unsigned>(call.weights[token * topk + column]));
    }
  }
  sync_warp();
}

inline int returned_weight(const Call& call, int lane, int position, int column) {
  char* const staging = staging_in(call, call.window, control_in(call.window).epoch);
  const auto pushed = [&](const Route& route) {
    char* const share = share_in(call, staging, route.peer);
    return weights_in(call, share, combine_slot(call, lane, position, route.last, route.peer))[column];
  };
  if (call.shape.legacy == 0) {
    const Route route = route_of(call, lane, position, column);
    return route.peer < 0 ? 0 : pushed(route);
  }
  float sum = 0;
  for (int done = -1;;) {
    Route next{most_peers, 0, 0, 0, 0};
    for (int other = 0; other < topk_of(call); ++other) {
      const Route route = route_of(call, lane, position, other);
      if (route.peer > done && route.peer < next.peer) next = route;
    }
    if (next.peer == most_peers) return static_cast<int>(bits_of(sum));
    sum += float_of(static_cast<unsigned>(pushed(next)));
    done = next.peer;
  }
}

inline void add_token(const Call& call, const Terms& terms, Sum kind, Offset row, Part part) {
  const Offset at = row * row_bytes_of(call);
  const char* const biases[2]{call.first_bias != nullptr ? call.first_bias + at : nullptr,
                              call.second_bias != nullptr ? call.second_bias + at : nullptr};
  if (kind == Sum::plain) add_up<Sum::plain>(terms, biases, call.out + at, part);
  if (kind == Sum::grouped) add_up<Sum::grouped>(terms, biases, call.out + at, part);
  if (kind == Sum::weighted) add_up<Sum::weighted>(terms, biases, call.out + at, part);
}

inline int outputs_a_token(const Call& call) { return call.shape.separate != 0 ? topk_of(call) : 1; }

/// A replayed graph raises nothing, so a failure shows in its results.
inline void poison(const Call& call, Offset thread, Offset threads) {
  const Offset rows = Offset{call.nodes} * call.tokens * outputs_a_token(call);
  for (Offset at = thread * 16; at < rows * row_bytes_of(call); at += threads * 16) {
    store(call.out + at, Unit<4>{{~0U, ~0U, ~0U, ~0U}});
  }
}

inline void reduce_rows(const Call& call) {
  PAGEWELL_BLOCK_SHARED Gathering all[block_warps];
  Gathering& found = all[block_warp()];
  const int outputs = outputs_a_token(call);
  if (control_in(call.window).failed != 0) {
    poison(call, grid_thread(), grid_size());
    return;
  }
  Sum kind = call.shape.expanded != 0 && call.shape.per_choice == 0 ? Sum::grouped : Sum::plain;
  if (is_low_latency(call) && call.weights != nullptr) kind = Sum::weighted;
  const int parts = parts_of(call);
  const int positions = least(call.tokens - call.first, call.chunk);

  for (Offset cell = grid_thread(); call.shape.weighted != 0 && cell < Offset{call.nodes} * positions * topk_of(call);
       cell += grid_size()) {
    const int index = static_cast<int>(cell / topk_of(call));
    const int column = static_cast<int>(cell % topk_of(call));
    const int lane = index / positions;
    const int position = call.first + index % positions;
    call.out_weights[(Offset{lane} * call.tokens + position) * topk_of(call) + column] =
        returned_weight(call, lane, position, column);
  }
  for (Items items{call, Offset{call.nodes} * positions * parts}; items.more(); items.next()) {
    const Offset item = items.at();
    const int index = static_cast<int>(item / parts);
    const Part part = part_of(call, static_cast<int>(item - Offset{index} * parts));
    const int lane = index / positions;
    const int position = call.first + index % positions;
    const Offset token = Offset{lane} * call.tokens + position;
    for (int output = 0; output < outputs; ++output) {
      gather(call, lane, position, call.shape.separate != 0 ? output : -1, found);
      if (call.shape.separate != 0 && found.terms.count == 0) continue;
      add_token(call, found.terms, kind, token * outputs + output, part);
    }
  }
}

inline void list_returned(const Call& call, Offset token, Terms& terms) {
  const Offset cell = token * topk_of(call);
  list_rows(call, call.terms + cell, call.weights != nullptr ? call.weights + cell : nullptr, terms);
}

/// Adds the rows that came back from the nodes. `terms` lists them for each of this rank's own tokens.
inline void total(const Call& call) {
  PAGEWELL_BLOCK_SHARED Terms all_terms[block_warps];
  Terms& terms = all_terms[block_warp()];
  const int parts = parts_of(call);
  for (Offset item = grid_warp(); item < Offset{call.tokens} * parts; item += grid_warps()) {
    const Offset token = item / parts;
    list_returned(call, token, terms);
    add_token(call, terms, call.weights != nullptr ? Sum::weighted : Sum::plain, token,
              part_of(call, static_cast<int>(item - token * parts)));
  }
}

}  // namespace pagewell::ep
