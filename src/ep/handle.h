// What a dispatch leaves for the calls that follow its routes.
#pragma once

#include "ep/steps/call.h"

namespace pagewell::ep {

/// An allocation costs the host as much as a launch, so the tables share one. A synced dispatch needs two.
enum class Tables : unsigned char { of_counts, of_rows, all };

/// Points the call's tables into `memory`, and returns the ints that they take. With null it only measures. The
/// tables that only a caller reads are there if the call has `rank_groups`.
Offset place_tables(Call& call, Tables which, int* memory);

/// Has the dispatch's routing, and none of its inputs and outputs.
Call along_routes(const Call& dispatch, Verb verb, bool expanded);

}  // namespace pagewell::ep
