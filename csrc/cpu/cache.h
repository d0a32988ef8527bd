#pragma once

#include "../rotary.h"

namespace prelayer::cpu {

// Throws std::out_of_range for a slot past the caches.
void validate(const Slots& slots, int32_t num_batches);

// Stores a token's k, which has been rotated, and its v.
void store_token(const Rotation& rotation, uint32_t batch, uint32_t token, uint32_t row);

}  // namespace prelayer::cpu
