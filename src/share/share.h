// Lets other processes of the same user map heap memory. docs/sharing.md has the rules. Any thread may call.
//
// Offers and tokens hold nothing. A block is leased only from the moment that somebody maps it.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "share/message.h"

namespace pagewell::share {

struct Buffer {
  Device device;
  Range range;
};

// The owner's side. The first call starts a thread that answers other processes.

enum class OfferId : std::uint64_t {};

/// Each buffer lies inside a live block. It waits for the work queued on their devices. `note` is the caller's own.
OfferId publish(const std::string& name, std::span<const Buffer> buffers, std::string note, bool writable);
/// What is attached stays so. An offer that is gone already, or is a parent process's, is ignored.
void withdraw(OfferId offer);

/// For the live block that covers `address`, if there is one. It waits for nothing: ordering is the caller's job.
/// `encode` and `decode` carry it to another process.
std::optional<Token> token_for(Device device, Address address);

// The receiver's side. It needs no block of its own, and the memory does not count as held.

/// When the last reference goes, it waits for the devices' queued work, unmaps, and tells the owner.
struct Attachment {
  std::vector<Buffer> buffers;  // In the order in which they were published.
  Address start{};              // For a token: where its `pages` are.
  std::string note;
  bool writable = false;
  mutable std::atomic<bool> fenced{false};  // Spares that wait. For a holder that has waited after its last use.
};

/// The longest wait for each answer of the owner's.
using Patience = std::chrono::milliseconds;

std::shared_ptr<const Attachment> attach(const std::string& name, Patience patience);
/// One buffer, the whole block, for the use of `device`: the owner's own or a peer of it.
std::shared_ptr<const Attachment> attach(const Token& token, Device device, Patience patience);
/// Keeps a reference to a small block's attachment for a tenth of a second, so that a weak one can find it again. The
/// owner's pause waits for that.
void keep_briefly(const std::shared_ptr<const Attachment>& attachment) noexcept;

}  // namespace pagewell::share
