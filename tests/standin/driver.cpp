// The CUDA driver: devices with one context each, a thread for each stream, and memory from malloc.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "standin.h"

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUctx_st {
  int device, references;
  CUstream default_stream;
};

struct CUstream_st {
  int device;
  std::deque<std::function<void()>> queue;
  bool is_destroyed = false;
  std::condition_variable wake;
};

// One recording of an event.
struct Marker {
  bool is_reached = false;
  Clock::time_point time;
};

struct CUevent_st {
  int device;
  std::shared_ptr<Marker> marker;
};

struct CUmod_st {
  std::string ptx;
};

namespace {

constexpr CUresult OK{}, INVALID_VALUE = CUresult(1), OUT_OF_MEMORY = CUresult(2),
                         NO_DEVICE = CUresult(100), INVALID_DEVICE = CUresult(101),
                         NOT_FOUND = CUresult(500), NOT_READY = CUresult(600),
                         ILLEGAL_ADDRESS = CUresult(700);
constexpr int MOST_DEVICES = 16;

struct Allocation {
  size_t bytes;
  int device;
};

// Never destroyed, because streams outlive `main`.
std::mutex& mutex = *new std::mutex;
std::condition_variable& progress = *new std::condition_variable;
auto& allocations = *new std::map<uintptr_t, Allocation>;
auto& streams = *new std::set<CUstream>;
auto& events = *new std::set<CUevent>;
std::string& faults = *new std::string(getenv("STANDIN_FAULTS") ? getenv("STANDIN_FAULTS") : "");
CUctx_st contexts[MOST_DEVICES];
thread_local CUcontext current;
std::atomic<long> live, launches, allocated;
std::atomic<unsigned> touched;
pid_t initialised_in;

// The numbers of the devices that this process sees.
std::vector<int> visible() {
  int count = getenv("STANDIN_DEVICES") ? atoi(getenv("STANDIN_DEVICES")) : 8;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> devices;
  for (int device = 0; !list && device < std::min(count, MOST_DEVICES); device++) {
    devices.push_back(device);
  }
  for (int device, used; list && sscanf(list, "%d%n", &device, &used) == 1;) {
    if (device < 0 || device >= count) break;
    devices.push_back(device);
    list += used + (list[used] == ',');
  }
  return devices;
}

void require_same_process() {
  if (initialised_in && initialised_in != getpid()) misuse("CUDA was used in a forked child");
}

int device_of_call() {
  if (current_device() < 0) misuse("a call was made without a current context");
  return current_device();
}

void run_stream(CUstream stream) {
  Lock lock(mutex);
  while (true) {
    stream->wake.wait(lock, [&] { return stream->is_destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    auto work = std::move(stream->queue.front());
    lock.unlock();
    // A stream lags behind its caller, so that a missing wait shows.
    if (is_injected("slow-streams")) usleep(2000);
    work();
    lock.lock();
    stream->queue.pop_front();
    progress.notify_all();
  }
  streams.erase(stream);
  delete stream;
}

CUstream new_stream(int device) {
  auto stream = new CUstream_st{device};
  streams.insert(stream);
  std::thread(run_stream, stream).detach();
  return stream;
}

CUstream resolve(CUstream stream, int device) {
  if (uintptr_t(stream) <= 2) {
    CUstream& fallback = contexts[device].default_stream;
    return fallback ? fallback : fallback = new_stream(device);
  }
  if (!streams.count(stream) || stream->is_destroyed) misuse("a destroyed stream was used");
  if (stream->device != device) misuse("a stream of another device was used");
  return stream;
}

std::shared_ptr<Marker> mark(CUstream stream, Lock&) {
  auto marker = std::make_shared<Marker>();
  stream->queue.push_back([marker] {
    Lock lock(mutex);
    *marker = {true, Clock::now()};
  });
  stream->wake.notify_one();
  return marker;
}

void await(std::shared_ptr<Marker> marker, Lock& lock) {
  progress.wait(lock, [&] { return !marker || marker->is_reached; });
}

CUevent_st& checked(CUevent event) {
  if (!events.count(event)) misuse("a destroyed event was used");
  return *event;
}

CUresult allocate(void** pointer, size_t bytes) {
  int device = device_of_call();
  if (is_injected("out-of-memory") || posix_memalign(pointer, 256, bytes)) return OUT_OF_MEMORY;
  // Fresh memory is not zero. Filling all of a large block would cost more than it shows.
  memset(*pointer, 0xfd, std::min(bytes, size_t(1) << 18));
  Lock lock(mutex);
  allocations[uintptr_t(*pointer)] = {bytes, device};
  live++, allocated++;
  return OK;
}

void release(uintptr_t address) {
  Lock lock(mutex);
  if (!allocations.erase(address)) misuse("memory was freed twice");
  free(reinterpret_cast<void*>(address));
}

CUresult free_now(uintptr_t address) {
  synchronize_device(device_of_call());
  release(address);
  live--;
  return OK;
}

CUresult submit(CUstream stream, std::function<void()> work) {
  enqueue(stream, device_of_call(), std::move(work));
  return OK;
}

void* device_memory(CUdeviceptr address, size_t bytes) {
  require_memory(reinterpret_cast<void*>(address), bytes, device_of_call(), "a copy");
  return reinterpret_cast<void*>(address);
}

}  // namespace

bool is_injected(const std::string& fault) {
  Lock lock(mutex);
  return faults.find(fault) != std::string::npos;
}

void misuse(const std::string& rule) {
  fprintf(stderr, "CUDA stand-in: %s\n", rule.c_str());
  abort();
}

void nap() { usleep(1000); }
void count_live(int change) { live += change; }

int current_device() {
  require_same_process();
  return current && current->references ? current->device : -1;
}

void require_memory(const void* pointer, size_t bytes, int device, const char* what) {
  if (bytes == 0) return;
  Lock lock(mutex);
  auto after = allocations.upper_bound(uintptr_t(pointer));
  if (after != allocations.begin()) {
    auto& [start, allocation] = *--after;
    if (uintptr_t(pointer) + bytes <= start + allocation.bytes && allocation.device == device) {
      return;
    }
  }
  misuse(std::string(what) + " reaches outside the memory of its device");
}

void enqueue(CUstream stream, int device, std::function<void()> work) {
  Lock lock(mutex);
  stream = resolve(stream, device);
  stream->queue.push_back(std::move(work));
  stream->wake.notify_one();
}

void synchronize_device(int device) {
  Lock lock(mutex);
  std::vector<std::shared_ptr<Marker>> markers;
  for (CUstream stream : streams) {
    if (stream->device == device && !stream->queue.empty()) markers.push_back(mark(stream, lock));
  }
  for (auto& marker : markers) await(marker, lock);
}

// Allocations, streams, events, modules, communicators and references to contexts.
EXPORT long standin_live() { return live; }
EXPORT long standin_launches() { return launches; }
EXPORT long standin_allocations() { return allocated; }
// A bit for each device whose context has been retained.
EXPORT long standin_touched() { return touched; }
EXPORT void standin_inject(const char* list) { Lock lock(mutex); faults = list; }

EXPORT CUresult cuInit(unsigned) {
  require_same_process();
  initialised_in = getpid();
  return visible().empty() ? NO_DEVICE : OK;
}
EXPORT CUresult cuDriverGetVersion(int* version) { return *version = 13000, OK; }
EXPORT CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR", OK; }
EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == OUT_OF_MEMORY     ? "out of memory"
          : error == NO_DEVICE       ? "no CUDA-capable device is detected"
          : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                     : "refused by the stand-in";
  return OK;
}

EXPORT CUresult cuDeviceGetCount(int* count) { return *count = visible().size(), OK; }
EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return size_t(ordinal) < visible().size() ? OK : INVALID_DEVICE;
}
EXPORT CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return snprintf(name, size, "Stand-in (not a GPU)"), OK;
}
EXPORT CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return memset(uuid, 0xa0 + visible().at(device), sizeof *uuid), OK;
}
EXPORT CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice) { return *bytes = 1ul << 32, OK; }
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  constexpr int COMPUTE_CAPABILITY_MAJOR = 75, MEMORY_POOLS_SUPPORTED = 115;
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? 9 : attribute == MEMORY_POOLS_SUPPORTED;
  return OK;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  Lock lock(mutex);
  *context = &contexts[device];
  contexts[device].device = device, contexts[device].references++;
  touched |= 1 << device, live++;
  return OK;
}
EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  require_same_process();
  Lock lock(mutex);
  bool is_last = contexts[device].references == 1;
  lock.unlock();
  if (is_last) synchronize_device(device);
  lock.lock();
  contexts[device].references--, live--;
  return OK;
}
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  return require_same_process(), *context = current, OK;
}
EXPORT CUresult cuCtxSetCurrent(CUcontext context) { return current = context, OK; }
EXPORT CUresult cuCtxSynchronize() { return synchronize_device(device_of_call()), OK; }
EXPORT CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, OK;
}

EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned) {
  int device = device_of_call();
  Lock lock(mutex);
  return *stream = new_stream(device), live++, OK;
}
EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
EXPORT CUresult cuStreamDestroy_v2(CUstream stream) {
  int device = device_of_call();
  Lock lock(mutex);
  resolve(stream, device)->is_destroyed = true;
  return stream->wake.notify_one(), live--, OK;
}
EXPORT CUresult cuStreamSynchronize(CUstream stream) {
  int device = device_of_call();
  Lock lock(mutex);
  return await(mark(resolve(stream, device), lock), lock), OK;
}
EXPORT CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return *status = CUstreamCaptureStatus(is_injected("capturing")), OK;
}
EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return OK; }
EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock(mutex);
  auto marker = checked(event).marker;
  lock.unlock();
  return submit(stream, [marker] { Lock lock(mutex); await(marker, lock); });
}

EXPORT CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st{device_of_call()};
  Lock lock(mutex);
  return events.insert(*event), live++, OK;
}
EXPORT CUresult cuEventDestroy_v2(CUevent event) {
  require_same_process();
  Lock lock(mutex);
  delete &checked(event);
  return events.erase(event), live--, OK;
}
EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
  int device = device_of_call();
  Lock lock(mutex);
  if (checked(event).device != device) misuse("an event was recorded on another device");
  return event->marker = mark(resolve(stream, device), lock), OK;
}
EXPORT CUresult cuEventQuery(CUevent event) {
  require_same_process();
  if (is_injected("illegal-address")) return ILLEGAL_ADDRESS;
  Lock lock(mutex);
  return !checked(event).marker || event->marker->is_reached ? OK : NOT_READY;
}
EXPORT CUresult cuEventSynchronize(CUevent event) {
  Lock lock(mutex);
  return await(checked(event).marker, lock), OK;
}
EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  Lock lock(mutex);
  auto elapsed = checked(end).marker->time - checked(start).marker->time;
  return *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count(), OK;
}

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return bytes ? allocate(reinterpret_cast<void**>(address), bytes) : INVALID_VALUE;
}
EXPORT CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  return bytes ? cuMemAlloc_v2(address, bytes) : (*address = 0, OK);
}
EXPORT CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes);
}
EXPORT CUresult cuMemFree_v2(CUdeviceptr address) { return free_now(address); }
EXPORT CUresult cuMemFreeHost(void* pointer) { return free_now(uintptr_t(pointer)); }
EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  if (!address) return OK;
  // cudarc frees without binding a context, so the stream is that of the memory's device.
  Lock lock(mutex);
  if (!allocations.count(address)) misuse("memory was freed twice");
  int device = allocations[address].device;
  lock.unlock();
  return enqueue(stream, device, [address] { release(address); }), live--, OK;
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  void* target = device_memory(to, bytes);
  return bytes ? submit(stream, [=] { memset(target, byte, bytes); }) : OK;
}
EXPORT CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                                     CUstream stream) {
  void *target = device_memory(to, bytes), *source = device_memory(from, bytes);
  return bytes ? submit(stream, [=] { memmove(target, source, bytes); }) : OK;
}
// Host memory is taken to be pageable: it is read before the call returns, or written before.
EXPORT CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes,
                                     CUstream stream) {
  if (!bytes) return OK;
  void* target = device_memory(to, bytes);
  std::string staged(static_cast<const char*>(from), bytes);
  return submit(stream, [target, staged] { memcpy(target, staged.data(), staged.size()); });
}
EXPORT CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!bytes) return OK;
  void* source = device_memory(from, bytes);
  submit(stream, [=] { memcpy(to, source, bytes); });
  return cuStreamSynchronize(stream);
}

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  synchronize_device(device_of_call());
  return *module = new CUmod_st{static_cast<const char*>(image)}, live++, OK;
}
EXPORT CUresult cuModuleUnload(CUmodule module) {
  synchronize_device(device_of_call());
  delete module;
  return live--, OK;
}
EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = find_kernel(name);
  bool is_in_ptx = module->ptx.find(std::string(".entry ") + name + "(") != std::string::npos;
  return *function && is_in_ptx ? OK : NOT_FOUND;
}
EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y,
                               unsigned grid_z, unsigned threads, unsigned block_y,
                               unsigned block_z, unsigned, CUstream stream, void** arguments,
                               void**) {
  if (blocks == 0 || threads != KERNEL_THREADS || grid_y * grid_z * block_y * block_z != 1) {
    return INVALID_VALUE;
  }
  return launches++, submit(stream, function->prepare(arguments[0], blocks));
}
EXPORT CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return submit(stream, [=] { function(data); });
}
