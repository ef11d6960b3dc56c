// A receiver's one connection to an owner. It carries all its loans, and closes with the last.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "share/channel.h"
#include "share/share.h"

namespace pagewell::share {

class Connection {
 public:
  /// Null if the process has ended, or is not in this state folder.
  static std::shared_ptr<Connection> to(ProcessId process);
  explicit Connection(Descriptor socket);

  /// Whether this is a forked child, which has none of the loans.
  [[nodiscard]] bool inherited() const { return channel_.number() < 0; }

  std::uint64_t new_loan() { return ++loans_made_; }
  /// Gives `begin` the layout, then `take` each piece, until their sizes add up. Even if it fails, `release` is due.
  void borrow(std::uint64_t loan, const Open& request, Patience patience, const std::function<void(Layout)>& begin,
              const std::function<void(const Ticket&)>& take);
  /// Waits a moment for the owner to take the memory back, unless it has stalled.
  void release(std::uint64_t loan) noexcept;

 private:
  void send_releases();
  template <class Answer>
  Answer await(std::uint64_t loan, Patience patience);

  std::mutex mutex_;
  Channel channel_;
  std::atomic<std::uint64_t> loans_made_{0};
  std::vector<std::uint64_t> unsent_releases_;
  bool stalled_ = false;
};

}  // namespace pagewell::share
