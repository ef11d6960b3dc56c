// The process's budgets. Each heap enters its device's ledger as it opens, and takes the budget that was set for the
// device, else for its kind, else by PAGEWELL_BUDGET.
#pragma once

#include <optional>

#include "base/size_text.h"
#include "driver/drivers.h"
#include "ledger/member.h"

namespace pagewell::ledger {

/// A device that is not open yet, as NVML or the system describes it.
struct Expected {
  int index = 0;
  DeviceFacts facts;
};

DeviceFacts host_facts();

/// Sets the budget of one device, or with no index of each of its kind. With no amount, the present one stays. It is
/// reserved at once on open devices and on `expected`, and on the others as they open. If it throws, nothing changes.
void set_budget(DeviceKind kind, std::optional<int> index, std::optional<Amount> amount,
                const std::optional<Expected>& expected = {});
/// Forgets what `set_budget` set for the kind, and ends its reservations.
void withdraw_budgets(DeviceKind kind);

/// What the device's heap could surely get now, as one block or many that lie end to end. Opens the heap.
Bytes available(Device device);

/// Of an open heap.
Member& member_of(Device device);

}  // namespace pagewell::ledger
