#pragma once

#include "../step.h"

namespace prelayer::cpu {

// Throws std::invalid_argument for a table that does not fit, and std::out_of_range for a bad batch.
template <Op op>
void validate(const Step& step);

// Validates the whole batch, and only then writes. No table changes meanwhile.
template <Op op>
void run_step(const Step& step);

}  // namespace prelayer::cpu
