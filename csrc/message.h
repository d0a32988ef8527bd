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

// Each library has its own copy. Those of the ops are given one from host_faults.cpp, since from 2.16 on torch turns
// this exception into a RuntimeError.
using Refusal = void (*)(const char*);
inline Refusal throw_refusal = [](const char* text) { throw std::invalid_argument(text); };

[[noreturn]] inline void refuse(const std::string& text) {
  throw_refusal(text.c_str());
  __builtin_unreachable();
}

}  // namespace prelayer

// Python sees a ValueError. The message is built only on failure.
#define PRELAYER_REQUIRE(condition, ...)                                    \
  do {                                                                      \
    if (!(condition)) ::prelayer::refuse(::prelayer::message(__VA_ARGS__)); \
  } while (false)
