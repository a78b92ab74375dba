// A CUDA driver and an NCCL for machines without a GPU. It holds this project's beliefs about
// both, and stops the process when a caller breaks one of their rules. See README.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#ifdef NVIDIA_HEADERS
// Compiling against the real headers checks every signature.
#include <cuda.h>
#include <nccl.h>
#else
enum CUresult : int {};
enum CUdevice_attribute : int {};
enum CUstreamCaptureStatus : int {};
enum CUstreamCaptureMode : int {};
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st* CUcontext;
typedef struct CUstream_st *CUstream, *cudaStream_t;
typedef struct CUevent_st* CUevent;
typedef struct CUmod_st* CUmodule;
typedef struct CUfunc_st* CUfunction;
typedef void (*CUhostFn)(void*);
struct CUuuid {
  char bytes[16];
};
enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress
};
enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };
enum ncclDataType_t : int {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16
};
typedef struct ncclComm* ncclComm_t;
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
};
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Whether STANDIN_FAULTS or `standin_inject` has asked for this misbehaviour.
bool is_injected(const std::string& fault);
[[noreturn]] void misuse(const std::string& rule);
void nap();

// Changes the count that `standin_live` reports.
void count_live(int change);
// The device of the calling thread's context, or -1.
int current_device();
// Checks that `bytes` at `pointer` lie in one allocation of `device`.
void require_memory(const void* pointer, size_t bytes, int device, const char* what);
// Runs `work` on the stream's thread, after all that the stream already holds.
void enqueue(CUstream stream, int device, std::function<void()> work);
void synchronize_device(int device);

struct CUfunc_st {
  // Copies the argument, and returns the work of the whole grid.
  std::function<std::function<void()>(const void* argument, unsigned blocks)> prepare;
};
CUfunc_st* find_kernel(const std::string& name);
extern const unsigned KERNEL_THREADS;

size_t size_of(ncclDataType_t type);
// `parts` holds `ranks` runs of `count` elements.
void reduce(void* out, const char* parts, size_t count, int ranks, ncclDataType_t, ncclRedOp_t);
