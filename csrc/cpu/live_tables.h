// The tables that states own. Only they keep the memory behind their entries alive.
#pragma once

#include <cstdint>

namespace prelayer::cpu {

// A size of 0 forgets the table.
void set_live_table(const void* address, int64_t num_bytes);

// Whether this is a live table, or a copy that still equals one, as a compiler's does. Hold tables_mutex().
bool matches_live_table(const void* address, int64_t num_bytes);

}  // namespace prelayer::cpu
