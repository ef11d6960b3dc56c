#include "gate/streams.h"

#include <map>
#include <set>

#include "base/mix.h"
#include "gate/captures.h"
#include "gate/hooks.h"
#include "gate/room.h"

namespace pagewell::gate {
namespace {

struct Streams {
  /// Past this many destroyed handles, every new stream counts as recycled.
  static constexpr std::size_t most_ended = 65'536;

  Mutex mutex;
  std::map<CUstream, KnownStream> living PAGEWELL_GUARDED_BY(mutex);
  std::set<CUstream> ended PAGEWELL_GUARDED_BY(mutex);
  std::uint64_t unlisted_rounds PAGEWELL_GUARDED_BY(mutex) = 0;
};

std::atomic<std::uint64_t> streams_ended{0};
std::atomic<bool> any_unlisted{false};

/// Spares a launch the lock. An entry holds until any stream ends, since a new one may then get its handle.
struct Seen {
  CUstream stream = nullptr;
  std::uint64_t ended = 0;
};
thread_local std::array<Seen, 16> seen_listed{};

}  // namespace

std::optional<KnownStream> find_stream(CUstream stream) {
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  const auto found = streams.living.find(stream);
  return found != streams.living.end() ? std::optional{found->second} : std::nullopt;
}

bool note_work(CUstream stream) {
  if (stream == nullptr) return true;  // The heap always fences it.
  if (stream == CU_STREAM_PER_THREAD) return false;
  Seen& seen = seen_listed[mix(raw(handle_of(stream))) % seen_listed.size()];
  const std::uint64_t ended = streams_ended;
  if (seen.stream == stream && seen.ended == ended) [[likely]] {
    return true;
  }
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  const auto found = streams.living.find(stream);
  if (found == streams.living.end()) return false;
  found->second.listed = true;
  seen = {.stream = stream, .ended = ended};
  return true;
}

void note_unlisted_work() { any_unlisted.store(true, std::memory_order_release); }

std::uint64_t unlisted_work() {
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  return streams.unlisted_rounds += any_unlisted.exchange(false) ? 1 : 0;
}

void forget_streams(CUcontext context) {
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  std::erase_if(streams.living, [&](const auto& entry) { return entry.second.context.handle == context; });
  ++streams_ended;
}

bool follow(int device, StreamHandle stream) {
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  const auto found = streams.living.find(stream_of(stream));
  if (found == streams.living.end() || !found->second.context.primary || found->second.context.device != device) {
    return false;
  }
  return found->second.listed = true;
}

void list_streams(int device, void (*visit)(void* state, StreamHandle stream, bool blocking), void* state) {
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  for (const auto& [stream, known] : streams.living) {
    if (known.listed && known.context.primary && known.context.device == device) {
      visit(state, handle_of(stream), known.blocking);
    }
  }
}

CUresult on_StreamCreate(Call call, const CUstream* stream, unsigned flags) {
  const CUresult result = with_room(call);
  const std::optional<Context> context = result == CUDA_SUCCESS ? current_context() : std::nullopt;
  if (!context) return result;
  auto& streams = the<Streams>();
  const MutexLock lock{streams.mutex};
  streams.living[*stream] = {
      .context = *context,
      .blocking = (flags & CU_STREAM_NON_BLOCKING) == 0,
      .listed = false,
      .recycled = streams.ended.contains(*stream) || streams.ended.size() == Streams::most_ended};
  return result;
}

CUresult on_StreamDestroy(Call call, CUstream stream) {
  std::optional<KnownStream> known;
  {
    auto& streams = the<Streams>();
    const MutexLock lock{streams.mutex};
    if (const auto node = streams.living.extract(stream)) known = node.mapped();
    ++streams_ended;
    if (streams.ended.size() < Streams::most_ended) streams.ended.insert(stream);
  }
  if (known && known->listed && known->context.primary) {
    if (const Client* const heap = client()) heap->stream_ends(known->context.device, handle_of(stream));
  }
  const CUresult result = call();
  if (result == CUDA_SUCCESS) forget_capture(stream);
  return result;
}

}  // namespace pagewell::gate
