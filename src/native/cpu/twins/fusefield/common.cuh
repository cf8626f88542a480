// What the device headers that the CPU shares need of the real common.cuh.
#pragma once

#include "fusefield/types.cuh"
