#include "live_tables.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "writes.h"

namespace prelayer::cpu {
namespace {

std::unordered_map<const void*, int64_t> sizes;

}  // namespace

void set_live_table(const void* address, int64_t num_bytes) {
  const std::unique_lock lock(tables_mutex());
  if (num_bytes == 0) {
    sizes.erase(address);
  } else {
    sizes[address] = num_bytes;
  }
}

bool matches_live_table(const void* address, int64_t num_bytes) {
  return sizes.contains(address) || std::ranges::any_of(sizes, [=](const auto& live) {
           return live.second == num_bytes && memcmp(live.first, address, num_bytes) == 0;
         });
}

}  // namespace prelayer::cpu
