// Included before all else, this makes a kernel read its number of samples from the GPU's memory.
// See `SampleCount`.
#pragma once

#define FUSEFIELD_DEVICE_COUNT
