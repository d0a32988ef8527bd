#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace prelayer {

template <typename... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace prelayer

// Python sees a ValueError. The message is built only on failure.
#define PRELAYER_REQUIRE(condition, ...)                                             \
  do {                                                                               \
    if (!(condition)) throw std::invalid_argument(::prelayer::message(__VA_ARGS__)); \
  } while (false)
