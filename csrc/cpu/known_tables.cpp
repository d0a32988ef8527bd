#include "known_tables.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "writes.h"

namespace prelayer::cpu {
namespace {

std::unordered_map<const void*, int64_t> sizes;

}  // namespace

void know_table(const void* address, int64_t host_bytes) {
  const std::unique_lock lock(tables_mutex());
  sizes[address] = host_bytes;
}

void forget_table(const void* address) {
  const std::unique_lock lock(tables_mutex());
  sizes.erase(address);
}

bool is_known_table(const void* address) {
  const std::shared_lock lock(tables_mutex());
  return sizes.contains(address);
}

bool matches_known_table(const void* address, int64_t num_bytes) {
  return sizes.contains(address) || std::ranges::any_of(sizes, [=](const auto& known) {
           return known.second == num_bytes && memcmp(known.first, address, num_bytes) == 0;
         });
}

}  // namespace prelayer::cpu
