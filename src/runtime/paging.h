// The process's part in taking turns and in pauses from outside: its one scheduler, and the thread that runs it.
#pragma once

#include <functional>

#include "driver/drivers.h"
#include "heap/heap.h"
#include "ledger/claim.h"

namespace pagewell {

/// Whether the process was started by `pagewell run --take-turns`.
bool takes_turns();

/// Lets a heap that is being opened be paged out, if its driver can stop the process.
void enable_paging(Heap& heap, Budget& budget);
/// Whether any heap can be.
bool can_page_out();
bool is_paused_until_used();
ledger::Activity process_activity();

/// For memory that the driver takes for itself on a GPU, which need not have a context yet. Has neighbours page out
/// `size` and more, until `retry` returns true or they have no more to give.
void make_room_for_driver(int index, Bytes size, const std::function<bool()>& retry);
/// A GPU's memory as a program that takes turns should see it: what others would page out for it is free.
DeviceMemory with_turns(int index, DeviceMemory whole);

}  // namespace pagewell
