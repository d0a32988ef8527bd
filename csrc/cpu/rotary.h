#pragma once

#include "../rotary.h"

namespace prelayer::cpu {

// Throws std::invalid_argument, before any write, if `axes` names an axis that the positions lack.
void rotate(const Rotation& rotation);

}  // namespace prelayer::cpu
