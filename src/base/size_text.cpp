#include "base/size_text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/text.h"

namespace pagewell {
namespace {

constexpr Bytes least = 2_MiB;
constexpr double most = 0x1p60;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::optional<double> bytes_in(std::string unit) {
  for (char& letter : unit) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const std::size_t prefix = std::string_view{"kmgt"}.find(unit.front());
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos || !(rest.empty() || rest == "i" || rest == "ib" || rest == "b")) return {};
  return std::pow(rest == "b" ? 1000 : 1024, prefix + 1);
}

Amount parse(std::string_view text, std::string_view what, bool shares) {
  const auto refusal = [&](const auto&... reason) {
    return Error{Code::invalid_argument, concat(what, " ", in_quotes(text), reason..., ". Give a size such as 20GiB",
                                                shares ? ", or a share of the device such as 40%." : ".")};
  };
  const std::string_view words = trimmed(text);
  double number = 0;
  const auto [end, failure] = std::from_chars(words.data(), words.data() + words.size(), number);
  const std::string unit{trimmed({end, words.data() + words.size()})};
  const std::optional<double> scale = bytes_in(unit);
  if (failure != std::errc{} || !std::isfinite(number) || !(scale || (shares && unit == "%"))) {
    throw refusal(shares ? " is neither a size nor a percentage" : " is not a size");
  }
  if (number <= 0) throw refusal(" leaves no memory");
  if (!scale) {
    if (number > 100) throw refusal(" is more than the whole device");
    return {.percent = number};
  }
  if (number * *scale > most) throw refusal(" is more than any machine has");
  const Bytes size{static_cast<std::uint64_t>(number * *scale)};
  if (size >= least) return {.size = size};
  throw unit.empty() ? refusal(" has no unit, and is too small to mean bytes")
                     : refusal(" is less than one page of ", least);
}

}  // namespace

Bytes Amount::of(Bytes total) const {
  const Bytes share{static_cast<std::uint64_t>(static_cast<double>(raw(total)) * percent / 100)};
  return std::max({size, share, 1_B});
}

Bytes parse_size(std::string_view text, std::string_view what) { return parse(text, what, false).size; }

Amount parse_amount(std::string_view text, std::string_view what) { return parse(text, what, true); }

}  // namespace pagewell
