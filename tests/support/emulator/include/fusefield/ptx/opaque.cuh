#pragma once

namespace fusefield {

inline int opaque(int value) { return value; }

}  // namespace fusefield
