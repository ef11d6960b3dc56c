#include "base/text.h"

namespace pagewell {

std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 256;
  constexpr std::string_view digits = "0123456789abcdef";
  const auto byte_at = [&](std::size_t at) { return static_cast<unsigned char>(text[at]); };
  std::string shown = "'";
  std::size_t at = 0;
  // The cut falls between UTF-8 characters.
  for (; at < text.size() && (at < longest || (at < longest + 3 && (byte_at(at) & 0xc0U) == 0x80U)); ++at) {
    const bool c1_control = byte_at(at) == 0xc2 && at + 1 < text.size() && byte_at(at + 1) < 0xa0;
    const unsigned char byte = byte_at(c1_control ? ++at : at);
    if (c1_control || byte < 0x20 || byte == 0x7f) {
      shown += {'\\', 'x', digits[byte / 16], digits[byte % 16]};
    } else {
      shown += text[at];
    }
  }
  return shown + (at < text.size() ? "...'" : "'");
}

}  // namespace pagewell
