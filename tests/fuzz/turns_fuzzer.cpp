#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "turns/control.h"
#include "turns/policy.h"

namespace {

using namespace pagewell;
using namespace pagewell::turns;
using Data = std::span<const std::byte>;

template <class Value>
Value take(Data& rest) {
  Value value{};
  const std::size_t size = std::min(sizeof value, rest.size());
  if (size != 0) std::memcpy(static_cast<void*>(&value), rest.data(), size);
  rest = rest.subspan(size);
  return value;
}

/// As they are, and as a message of the right size behind a sound magic.
template <class Message, class Use>
void read_messages(Data bytes, const Use& use) {
  Data rest = bytes;
  auto message = take<Message>(rest);
  message.magic = control_magic;
  for (const Data one : {bytes, Data{std::as_bytes(std::span{&message, 1})}}) {
    try {
      use(one);
    } catch (const Error& error) {
      if (error.code() > Code::internal || std::strlen(error.what()) >= sizeof(Reply::text)) std::abort();
    }
  }
}

/// Whatever the board holds, orders go only to other commands, and for no more than they have.
void read_board(Data rest) {
  Standing mine{.process = 1, .command = 1, .waits = 1};
  const DeviceKey device{1};
  std::vector<Neighbour> others;
  while (!rest.empty()) {
    auto one = take<Standing>(rest);
    one.command %= 3;
    one.holdings.front().device = device;
    if (const std::optional<Standing> sound = decode(encode(one))) {
      others.push_back({*sound, static_cast<Liveness>(one.unused % 3)});
    }
  }
  const Time now{std::chrono::seconds{1}};
  const Outlook outlook = outlook_for(mine, others, device, now, now);
  for (const Order& order : outlook.orders(1_GiB)) {
    const auto fits = [&](const Neighbour& other) {
      const Standing& its = other.standing;
      return its.process == order.process && its.command != mine.command && order.level < its.on(device).movable;
    };
    if (std::ranges::none_of(others, fits)) std::abort();
  }
  if (ordered_level(mine, others, device) && !kin_of(mine, others, now).ordered) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const Data bytes = std::as_bytes(std::span{data, size});
  read_messages<Command>(bytes, decode_command);
  read_messages<Reply>(bytes, [](Data one) { decode_reply(one).raise_failure(); });
  read_board(bytes);
  return 0;
}
