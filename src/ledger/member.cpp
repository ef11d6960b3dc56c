#include "ledger/member.h"

#include "base/fork.h"
#include "ledger/holdings.h"
#include "ledger/lender.h"

namespace pagewell::ledger {

struct Member::Parts {
  Parts(const DeviceGauge& device, const Claim& first, ProcessInfo first_info, Unseen unseen, Bytes held = 0_B,
        Bytes paused = 0_B)
      : account{device.facts().uuid, device.facts().overcommits, first, unseen},
        neighbours{account, device},
        holdings{account, neighbours, device, held},
        lender{account, neighbours, device, paused},
        info{std::move(first_info)} {
    write({});  // A process that has a budget and has not opened the device has no steward to say who it is.
  }

  [[nodiscard]] static std::unique_ptr<Parts> make(const DeviceGauge& device, std::uint64_t process, Unseen unseen) {
    const ProcessInfo own = own_process_info();
    return std::make_unique<Parts>(device, first_claim(process, device.facts().total, own.name), own, unseen);
  }

  /// A forked child draws on its parent's budget, but does not keep the reservation alive.
  [[nodiscard]] std::unique_ptr<Parts> for_child(const DeviceGauge& device) const {
    const Claim& theirs = account.parents_claim();
    const ProcessInfo own = own_process_info();
    Claim first = first_claim(process_identity(), theirs.total, own.name);
    first.cap = theirs.cap;
    if (theirs.cap != 0_B) first.group = theirs.group;
    auto made = std::make_unique<Parts>(device, first, own, Unseen::carry_on, holdings.inherited() + theirs.held,
                                        lender.inherited() + theirs.paused);
    made->parent = this;
    return made;
  }

  /// Says whether it reached the file.
  bool write(Usage usage) {
    {
      const MutexLock lock{info_mutex};
      usage.info = info;
    }
    return account.use_file([&](LedgerFile& file, const Claim& mine) {
      usage.idle = std::min(usage.idle, mine.held);
      file.write(mine, usage);
    });
  }

  std::uint64_t forks = fork_count();
  const Parts* parent = nullptr;  // Never destroyed in this process: a thread that the fork left behind may be in it.
  Account account;
  Neighbours neighbours;
  Holdings holdings;
  Lender lender;
  Mutex info_mutex;
  ProcessInfo info PAGEWELL_GUARDED_BY(info_mutex);
  std::atomic<std::uint64_t> entered{0};       // What `Account::mend` returned last.
  std::atomic<std::uint64_t> published_in{0};  // And what it had returned when usage last reached the file.
};

Member::Member(DeviceFacts facts, bool required, std::uint64_t process)
    : device_{std::move(facts)},
      parts_{Parts::make(device_, process, required || state_folder_is_named() ? Unseen::fail : Unseen::carry_on)
                 .release()} {}

Member::~Member() {
  if (const Parts* const parts = parts_; parts->forks == fork_count()) delete parts;
}

Member::Parts& Member::parts() {
  Parts* found = parts_;
  if (found->forks == fork_count()) return *found;
  std::unique_ptr<Parts> made = found->for_child(device_);
  if (!parts_.compare_exchange_strong(found, made.get())) return *found;
  Parts& own = *made.release();
  if (attached_ && forked_) forked_();
  return own;
}

void Member::attach(Driver& driver, std::function<void()> forked) {
  Parts& own = parts();  // If it was made before a fork, `forked` must not run for that one.
  {
    // A program that starts its own workers sets their ranks after their budgets, but before they open a device.
    ProcessInfo info = own_process_info();
    const MutexLock lock{own.info_mutex};
    own.info = std::move(info);
  }
  device_.attach(driver);
  forked_ = std::move(forked);
  attached_ = true;
}

void Member::reserve(Bytes size, std::uint64_t group) { parts().holdings.reserve(size, group); }
void Member::cap(Bytes size, std::uint64_t group) {
  parts().account.change([&](Claim& mine) {
    mine.cap = size;
    mine.group = group;
  });
}

Bytes Member::reserved() { return parts().account.mine().reserved; }
Shares Member::shares() { return parts().account.shares(); }

bool Member::take(Bytes size) { return parts().holdings.take(size); }
Bytes Member::room() { return parts().holdings.room(); }
Bytes Member::room_under_cap() { return shares().room_under_own_cap(); }
std::string Member::refusal(Bytes size) { return shares().shortage(size); }
bool Member::capped() { return parts().account.mine().cap != 0_B; }

void Member::give(Bytes size) noexcept {
  attempt([&] { parts().holdings.give(size); });
}

void Member::mark_external(Bytes size) noexcept {
  attempt([&] { parts().holdings.mark_external(size); });
}

void Member::give_external(Bytes size) noexcept {
  attempt([&] { parts().holdings.give(size, size); });
}

bool Member::ask_neighbours(Bytes size) { return parts().neighbours.ask_for(size); }
std::string Member::neighbours() { return parts().neighbours.describe(); }
bool Member::asked() { return parts().neighbours.asked(); }
void Member::answer() { parts().neighbours.answer(); }

void Member::recall(Bytes size, Bytes idle) { parts().lender.recall(size, idle); }
bool Member::await(Bytes size, Bytes idle) { return parts().lender.await(size, idle); }
bool Member::has_lent() { return parts().account.mine().lent != 0_B; }

void Member::note_paused(Bytes total) noexcept {
  attempt([&] { parts().lender.note_paused(total); });
}

void Member::count(const Counters& more) noexcept {
  attempt(
      [&] { parts().account.use_file([&](const LedgerFile& file, const Claim& mine) { file.count(mine, more); }); });
}

void Member::stop_waiting() noexcept {
  attempt([this] { parts().lender.stop_waiting(); });
}

bool Member::mend() {
  Parts& own = parts();
  own.entered = own.account.mend();
  own.neighbours.heartbeat();
  return own.published_in != own.entered;
}

void Member::publish(Usage usage) {
  Parts& own = parts();
  usage.live = excess(usage.live, own.holdings.inherited() + own.lender.inherited());
  if (!usage.tags.empty()) own.account.change([](Claim& mine) { mine.has_regions = 1; });
  own.published_in = own.write(std::move(usage)) ? own.entered.load() : 0;
}

}  // namespace pagewell::ledger
