// Admission's writes. As on a GPU's stream, they fall between two steps, so what an entry pointed at may be
// freed as soon as the entry has changed. Steps run without the GIL, which therefore cannot ensure this.
#pragma once

#include <cstdint>
#include <shared_mutex>

namespace prelayer::cpu {

// Steps share it. It is one for all tables, since a compiled graph may pass a step its own copy of one.
std::shared_mutex& tables_mutex();

// `script` holds (uint64 address, int32 size, that many bytes), one after another.
void apply_writes(const char* script, int64_t num_bytes);

}  // namespace prelayer::cpu
