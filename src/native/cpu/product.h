// A matrix product for the builds of PyTorch that export no BLAS, such as those for Windows.
#pragma once

#include "borrowed.h"

namespace fusefield::cpu {

// Does what `multiply` does.
void multiply_without_blas(const Matrix& a, const Matrix& b, const Matrix& product,
                           bool accumulates);

}  // namespace fusefield::cpu
