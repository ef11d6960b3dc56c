// From expert ids to rows. Every row's place follows from counts, so the order is fixed and nothing is sorted.
#pragma once

#include "ep/steps/meeting.h"

namespace pagewell::ep {

inline constexpr int tile_words = tile_tokens / 32;

/// A bit for each token of a tile.
struct TokenSet {
  unsigned word[tile_words];
};

inline int count_below(const TokenSet& set, int token) {
  int count = 0;
  PAGEWELL_UNROLL
  for (int word = 0; word < tile_words; ++word) {
    const int below = token - word * 32;
    if (below > 0) count += count_bits(below >= 32 ? set.word[word] : set.word[word] & ((1U << below) - 1));
  }
  return count;
}

/// Checks one id, and fills in the choice's expert and last column.
inline Choice choose(const Call& call, int lane, int position, int column) {
  const Offset token = Offset{lane} * call.tokens + position;
  const Offset id = id_at(call, token * topk_of(call) + column);
  Choice choice{-1, column, 0, 0};
  if (call.kept_ids != nullptr) set_id(call, call.kept_ids, token * topk_of(call) + column, id);
  if (id == -1) return choice;

  int fault = Fault::bad_expert;
  if (id >= 0 && id < call.shape.experts) {
    fault = Fault::none;
    const int peer_first = static_cast<int>(id) / local_experts(call) * local_experts(call);
    for (int later = column + 1; later < topk_of(call); ++later) {
      const Offset other = id_at(call, token * topk_of(call) + later);
      if (other == id) fault = Fault::repeated_expert;
      if (other >= peer_first && other < peer_first + local_experts(call)) choice.last = later;
    }
    const int expert = static_cast<int>(id) - call.node * node_experts(call);
    if (expert >= 0 && expert < node_experts(call)) choice.expert = expert;
  }
  Fault& own = control_in(call.window).own;
  if (fault != Fault::none && claim(own.kind, fault)) {
    own.rank = lane * call.peers + call.peer;
    own.where = call.origins != nullptr ? call.origins[token] : position;
    own.found = id;
    own.expected = call.shape.experts;
  }
  return choice;
}

/// Turns a lane's counts for a bin into running sums, and returns the whole.
inline int sum_tiles(const Call& call, int lane, int bin) {
  constexpr int batch = 16;  // Loads in flight.
  int sum = 0;
  for (int first = 0; first < tiles_of(call); first += batch) {
    int counts[batch];
    PAGEWELL_UNROLL
    for (int index = 0; index < batch; ++index) {
      counts[index] = first + index < tiles_of(call) ? tile_of(call, lane, first + index)[bin] : 0;
    }
    PAGEWELL_UNROLL
    for (int index = 0; index < batch; ++index) {
      if (first + index < tiles_of(call)) tile_of(call, lane, first + index)[bin] = sum;
      sum += counts[index];
    }
  }
  return sum;
}

/// Writes this rank's counts into every peer's window, for the next signal to announce. One block.
inline void tally(const Call& call) {
  const Control& control = control_in(call.window);
  if (control.failed != 0) return;
  const unsigned epoch = control.epoch + 1;
  for (int index = block_thread(); index < call.nodes * bins_of(call); index += block_size()) {
    const int count = sum_tiles(call, index / bins_of(call), index % bins_of(call));
    for (int peer = 0; peer < call.peers; ++peer) {
      if (control.masked[peer] == 0) counts_in(control.windows[peer], epoch, call.peer)[index] = count;
    }
  }
}

/// Fills `choices` and the tiles' counts. A block takes a tile at a time.
inline void count_tiles(const Call& call) {
  PAGEWELL_BLOCK_SHARED TokenSet sets[most_peers + most_experts];
  const int topk = topk_of(call);
  for (int item = grid_block(); item < call.nodes * tiles_of(call); item += grid_blocks()) {
    const int lane = item / tiles_of(call);
    const int tile = item % tiles_of(call);
    const int first = tile * tile_tokens;
    const int size = least(tile_tokens, call.tokens - first) * topk;
    Choice* const choices = call.choices + (Offset{lane} * call.tokens + first) * topk;

    for (int bin = block_thread(); bin < bins_of(call); bin += block_size()) sets[bin] = {};
    sync_block();
    for (int index = block_thread(); index < size; index += block_size()) {
      const int token = index / topk;
      const int expert = (choices[index] = choose(call, lane, first + token, index % topk)).expert;
      if (expert < 0) continue;
      set_bits(sets[expert / local_experts(call)].word[token / 32], 1U << token % 32);
      set_bits(sets[call.peers + expert].word[token / 32], 1U << token % 32);
    }
    sync_block();
    for (int index = block_thread(); index < size; index += block_size()) {
      Choice& choice = choices[index];
      if (choice.expert < 0) continue;
      choice.peer_ordinal = count_below(sets[choice.expert / local_experts(call)], index / topk);
      choice.expert_ordinal = count_below(sets[call.peers + choice.expert], index / topk);
    }
    for (int bin = block_thread(); bin < bins_of(call); bin += block_size()) {
      tile_of(call, lane, tile)[bin] = count_below(sets[bin], tile_tokens);
    }
    sync_block();
  }
}

inline int aligned(const Call& call, int count) { return covering(count, call.shape.alignment) * call.shape.alignment; }

/// After a failure nothing is received. `sizes` gets each expert's aligned count.
inline void plan_starts(const Call& call, int* sizes) {
  const Control& control = control_in(call.window);
  const bool failed = control.failed != 0;
  const unsigned epoch = control.epoch;
  constexpr int batch = 8;  // Loads in flight.
  for (int bin = block_thread(); bin < bins_of(call); bin += block_size()) {
    int sum = 0;
    for (int first = 0; first < sources_of(call); first += batch) {
      int counts[batch];
      PAGEWELL_UNROLL
      for (int index = 0; index < batch; ++index) {
        const int lane = (first + index) / call.peers;
        const int peer = (first + index) % call.peers;
        const bool heard = !failed && lane < call.nodes && control.masked[peer] == 0;
        counts[index] = heard ? counts_in(call.window, epoch, peer)[lane * bins_of(call) + bin] : 0;
      }
      PAGEWELL_UNROLL
      for (int index = 0; index < batch; ++index) {
        if (first + index < sources_of(call)) start_of(call, first + index, bin) = sum;
        sum += counts[index];
      }
    }
    start_of(call, sources_of(call), bin) = sum;
    if (bin >= call.peers) sizes[bin - call.peers] = aligned(call, sum);
    if (masks_late(call) && bin < call.peers) unheard(call, bin) = control.masked[bin];
  }
}

inline void plan_expert(const Call& call, const int* sizes, int expert) {
  const int local = expert % local_experts(call);
  int block = 0;
  if (is_low_latency(call)) {
    block = local * call.shape.max_rows;
  } else {
    for (int earlier = expert - local; earlier < expert; ++earlier) block += sizes[earlier];
  }
  block_of(call, expert) = block;
  if (expert / local_experts(call) != call.peer) return;

  const int count = total_of(call, call.peers + expert);
  if (call.expert_counts != nullptr) call.expert_counts[local] = count;
  if (call.expert_sums != nullptr) {
    call.expert_sums[local] = block + (call.shape.expanded != 0 ? count : aligned(call, count));
  }
  if (call.statistics != nullptr) call.statistics[local] += count;
  if (call.shape.verb == Verb::synced_dispatch) {
    call.report->counts[local] = count;
    fence();
  }
}

/// The wait for a signal that carries counts. From them it fills `starts` and what the caller sees. One block.
inline void plan(const Call& call) {
  PAGEWELL_BLOCK_SHARED int sizes[most_experts];
  const Control& control = control_in(call.window);
  wait(call);
  plan_starts(call, sizes);
  sync_block();
  for (int expert = block_thread(); expert < node_experts(call); expert += block_size())
    plan_expert(call, sizes, expert);
  for (int group = block_thread(); call.rank_sums != nullptr && group < call.rank_groups; group += block_size()) {
    int sum = 0;
    for (int source = 0; source < sources_of(call); ++source) {
      const int count = start_of(call, source + 1, call.peer) - start_of(call, source, call.peer);
      if (source % call.rank_groups <= group) sum += count;
    }
    call.rank_sums[group] = sum;
  }
  const int ranges = call.ranges != nullptr ? local_experts(call) * sources_of(call) : 0;
  for (int index = block_thread(); index < ranges; index += block_size()) {
    const int bin = call.peers + call.peer * local_experts(call) + index / sources_of(call);
    const int start = start_of(call, index % sources_of(call), bin);
    call.ranges[index] = Offset{start} << 32 | (start_of(call, index % sources_of(call) + 1, bin) - start);
  }
  sync_block();
  if (block_thread() != 0) return;

  routed_at(call) = static_cast<int>(control.epoch);
  if (call.shape.verb == Verb::synced_dispatch) {
    int max_tokens = 0;
    for (int peer = 0; peer < call.peers; ++peer) {
      const int tokens = control.headers[control.epoch % 2][peer].tokens;
      max_tokens = tokens > max_tokens ? tokens : max_tokens;
    }
    call.report->max_tokens = max_tokens;
    call.report->received = total_of(call, call.peer);
    release(call.report->planned, 1);
  } else if (call.shape.legacy != 0) {  // Others leave room for the worst case.
    for (int peer = 0; peer < call.peers && control.failed == 0; ++peer) {
      if (total_of(call, peer) <= call.shape.max_rows) continue;
      fail(call, {Fault::overflow, rank_of(call, peer), 0, 0, total_of(call, peer), call.shape.max_rows});
    }
  }
}

}  // namespace pagewell::ep
