#pragma once

#include <string>
#include <string_view>

namespace pagewell {

/// A user's text for a message: in quotes, cut if it is very long, and with nothing that a terminal would obey.
std::string in_quotes(std::string_view text);

}  // namespace pagewell
