// How steps end. A step's last block may go on to signal or to meet the peers, which saves a launch.
#pragma once

#include "ep/steps/combine.h"
#include "ep/steps/dispatch.h"

namespace pagewell::ep {

/// The wait of a call's last meeting. Once that has passed, no peer uses the rows that this rank announced. One block.
inline void conclude(const Call& call) {
  wait(call);
  if (control_in(call.window).failed != 0) {
    // The sums may have read the input of a peer that had given up, and had put it to other use.
    if (call.shape.verb == Verb::combine) poison(call, block_thread(), block_size());
  } else if (call.ticket != 0 && block_thread() == 0) {
    release(call.report->concluded, static_cast<unsigned>(call.ticket));
  }
}

inline void count(const Call& call) {
  count_tiles(call);
  if (!finishes_last(control_in(call.window).finished)) return;
  tally(call);
  sync_block();
  if (call.closing == Closing::signal) signal(call);
  if (call.closing == Closing::plan) plan(call);
}

inline void close_rows(const Call& call) {
  if (call.closing == Closing::none || !finishes_last(control_in(call.window).finished)) return;
  if (call.closing == Closing::signal) signal(call);
  if (call.closing == Closing::wait) wait(call);
  if (call.closing == Closing::conclude) conclude(call);
}

inline void send(const Call& call) {
  send_rows(call);
  close_rows(call);
}

inline void push(const Call& call) {
  push_rows(call);
  close_rows(call);
}

inline void reduce(const Call& call) {
  reduce_rows(call);
  close_rows(call);
}

}  // namespace pagewell::ep
