// The one module that the library loads. `kernels/build.py` turns it into `kernels.ptx`.
#include "primitives.cuh"

#include "bucket.cuh"
#include "exact.cuh"
