// NCCL over Unix sockets, so that ranks can be threads or processes. A call becomes a "kernel" on
// its stream, which moves bytes until it is done or aborted.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "standin.h"

// Each pair of ranks has a socket for data, one for connecting, and one for word of an abort.
enum Channel { DATA, SETUP, GARBAGE, CHANNELS };

struct ncclComm {
  int rank, size, device;
  bool is_blocking;
  std::vector<std::array<int, CHANNELS>> sockets;
  std::set<std::tuple<int, bool, bool>> connected;
  std::thread job;
  // Set from the start of a job until the next call clears it away, for the thread that began it.
  std::shared_ptr<std::atomic<bool>> is_job_kept;
  std::atomic<ncclResult_t> state{ncclSuccess}, network{ncclSuccess};
  std::atomic<bool> is_aborted{false}, is_in_call{false};
  std::atomic<long> launched{0}, finished{0};
};

namespace {

struct Transfer {
  int peer;
  bool is_send;
  char* data;
  size_t left;
  // Sends and receives have connections apart from those of the collectives.
  bool is_message = false;
};

struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  std::vector<Transfer> transfers;
  std::function<void()> finish;
};

std::atomic<long> communicators;
thread_local int depth;
thread_local std::vector<Call> grouped;

// NCCL allows one thread at a time in a communicator, even for polling and abort.
struct Exclusive {
  ncclComm_t comm;
  explicit Exclusive(ncclComm_t comm) : comm(comm) {
    current_device();
    if (comm->is_in_call.exchange(true)) misuse("two threads used one communicator at once");
  }
  ~Exclusive() { comm->is_in_call = false; }
};

// Moves every transfer, in order for each peer and direction. Like a real kernel it waits for a
// dead peer for ever, and it ends over garbage when this rank or a peer aborts.
bool move(ncclComm_t comm, std::vector<Transfer> transfers, Channel channel) {
  while (!comm->is_aborted) {
    std::set<std::pair<int, bool>> busy;
    std::vector<pollfd> waits;
    for (Transfer& transfer : transfers) {
      if (!transfer.left || !busy.insert({transfer.peer, transfer.is_send}).second) continue;
      auto& sockets = comm->sockets[transfer.peer];
      int fd = sockets[channel], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
      ssize_t moved = transfer.is_send ? send(fd, transfer.data, transfer.left, flags)
                                       : recv(fd, transfer.data, transfer.left, flags);
      char byte;
      if (moved > 0) {
        transfer.data += moved, transfer.left -= moved;
        if (!transfer.left) busy.erase({transfer.peer, transfer.is_send});
      } else if (channel == DATA && recv(sockets[GARBAGE], &byte, 1, flags | MSG_PEEK) == 1) {
        return false;
      } else if (moved == 0 || errno != EAGAIN) {
        if (is_injected("remote-error")) comm->network = ncclRemoteError;
        continue;
      }
      if (transfer.left) waits.push_back({fd, short(transfer.is_send ? POLLOUT : POLLIN), 0});
    }
    if (busy.empty()) return true;
    poll(waits.data(), waits.size(), 2);
  }
  return false;
}

// Transfers from a rank to itself are copies, and must pair up within the group.
void copy_own(int rank, std::vector<Transfer>& transfers) {
  for (Transfer& from : transfers) {
    if (from.peer != rank || !from.is_send || !from.left) continue;
    auto to = std::find_if(transfers.begin(), transfers.end(), [&](Transfer& other) {
      return other.peer == rank && !other.is_send && other.left;
    });
    if (to == transfers.end() || to->left != from.left) misuse("a send to self has no receive");
    memmove(to->data, from.data, from.left);
    from.left = to->left = 0;
  }
}

void clear_job(ncclComm_t comm) {
  if (comm->job.joinable()) comm->job.join();
  if (auto is_kept = std::move(comm->is_job_kept)) *is_kept = false;
}

ncclResult_t start(ncclComm_t comm, std::function<ncclResult_t()> job) {
  if (comm->is_blocking) return job();
  clear_job(comm);
  thread_local auto is_job_kept = std::make_shared<std::atomic<bool>>();
  if (is_job_kept->exchange(true) && is_injected("nccl-2.26")) {
    misuse("a thread began a job while it still kept that of another communicator");
  }
  comm->is_job_kept = is_job_kept;
  comm->state = ncclInProgress;
  comm->job = std::thread([comm, job] { comm->state = job(); });
  return ncclInProgress;
}

// Connects on first use, which waits for the peer, and only then queues the kernel.
ncclResult_t launch(std::vector<Call> calls) {
  ncclComm_t comm = calls[0].comm;
  std::vector<Transfer> transfers, greetings;
  std::vector<char> bytes(8 * comm->size);
  for (Call& call : calls) {
    transfers.insert(transfers.end(), call.transfers.begin(), call.transfers.end());
  }
  for (Transfer& transfer : transfers) {
    if (transfer.peer == comm->rank) continue;
    if (!comm->connected.insert({transfer.peer, transfer.is_send, transfer.is_message}).second) {
      continue;
    }
    for (bool is_send : {true, false}) {
      greetings.push_back({transfer.peer, is_send, &bytes[greetings.size()], 1});
    }
  }
  if (!move(comm, greetings, SETUP)) return ncclInternalError;
  if (is_injected("slow-launch")) usleep(5000);
  enqueue(calls[0].stream, comm->device, [=, turn = comm->launched++]() mutable {
    while (comm->finished != turn) nap();
    while (is_injected("kernel-hangs") && !comm->is_aborted) nap();
    bool may_run = !comm->is_aborted;
    for (Transfer& transfer : transfers) {
      if (may_run && !calls[0].finish) {
        require_memory(transfer.data, transfer.left, comm->device, "a queued NCCL call");
      }
    }
    if (may_run) copy_own(comm->rank, transfers);
    if (may_run && move(comm, transfers, DATA)) {
      if (calls[0].finish) calls[0].finish();
    } else if (comm->is_aborted) {
      for (auto& sockets : comm->sockets) send(sockets[GARBAGE], "!", 1, MSG_NOSIGNAL);
    }
    comm->finished++;
  });
  return ncclSuccess;
}

Transfer transfer(ncclComm_t comm, int peer, bool is_send, const void* data, size_t bytes) {
  if (peer < 0 || peer >= comm->size) misuse("a rank is out of range");
  require_memory(data, bytes, comm->device, "an NCCL buffer");
  return {peer, is_send, static_cast<char*>(const_cast<void*>(data)), bytes};
}

ncclResult_t flush() {
  if (depth > 0 || grouped.empty()) return ncclSuccess;
  std::vector<Call> calls = std::move(grouped);
  grouped.clear();
  Exclusive exclusive(calls[0].comm);
  return start(calls[0].comm, [calls] { return launch(calls); });
}

ncclResult_t call(Call call) {
  if (call.comm->state == ncclInProgress) misuse("a communicator was used while in progress");
  if (uintptr_t(call.stream) == 2) misuse("a non-blocking call used the per-thread stream");
  if (is_injected("enqueue-fails")) return ncclUnhandledCudaError;
  grouped.push_back(std::move(call));
  return flush();
}

ncclResult_t message(Transfer transfer, ncclComm_t comm, cudaStream_t stream) {
  transfer.is_message = true;
  return call({comm, stream, {transfer}});
}

// Sends rank r the `count` elements at `in + r * stride`. With a root, only the root receives.
ncclResult_t reduction(const void* in, void* out, size_t count, size_t stride, ncclDataType_t type,
                       ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  if (count == 0) return ncclSuccess;
  if (depth > 0) misuse("the stand-in does not group reductions");
  size_t bytes = count * size_of(type);
  bool receives = root < 0 || root == comm->rank;
  auto parts = std::make_shared<std::vector<char>>(receives ? bytes * comm->size : 0);
  if (receives) require_memory(out, bytes, comm->device, "an NCCL buffer");
  Call work{comm, stream, {}, [=] {
              if (receives) reduce(out, parts->data(), count, comm->size, type, op);
            }};
  for (int peer = 0; peer < comm->size; peer++) {
    auto from = static_cast<const char*>(in) + peer * stride * size_of(type);
    if (root < 0 || root == peer) work.transfers.push_back(transfer(comm, peer, true, from, bytes));
    if (receives) work.transfers.push_back({peer, false, &(*parts)[peer * bytes], bytes});
  }
  return call(work);
}

socklen_t address_of(const ncclUniqueId& id, int rank, sockaddr_un* address) {
  *address = {AF_UNIX};
  // A file, unlike an abstract address, can be reached from another network namespace.
  const char* folder = getenv("STANDIN_SOCKETS");
  int length = folder ? snprintf(address->sun_path, 100, "%s/%.32s-%d", folder, id.internal, rank)
                      : snprintf(address->sun_path + 1, 100, "%.64s-%d", id.internal, rank);
  return offsetof(sockaddr_un, sun_path) + 1 + length;
}

ncclResult_t connect_all(ncclComm_t comm, ncclUniqueId id) {
  while (is_injected("init-hangs") && !comm->is_aborted) nap();
  if (is_injected("init-fails")) return ncclSystemError;
  sockaddr_un address;
  auto generic = reinterpret_cast<sockaddr*>(&address);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (bind(listener, generic, address_of(id, comm->rank, &address)) || listen(listener, 1024)) {
    misuse("a unique id was used twice");
  }
  for (int tag = 0; tag < comm->rank * CHANNELS; tag++) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    comm->sockets[tag / CHANNELS][tag % CHANNELS] = fd;
    socklen_t length = address_of(id, tag / CHANNELS, &address);
    while (connect(fd, generic, length) && !comm->is_aborted) nap();
    int own_tag = comm->rank * CHANNELS + tag % CHANNELS;
    send(fd, &own_tag, sizeof own_tag, MSG_NOSIGNAL);
  }
  for (int left = (comm->size - 1 - comm->rank) * CHANNELS; left && !comm->is_aborted;) {
    int tag, fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (fd < 0) {
      nap();
    } else if (recv(fd, &tag, sizeof tag, MSG_WAITALL) == sizeof tag) {
      comm->sockets[tag / CHANNELS][tag % CHANNELS] = fd, left--;
    } else {
      close(fd);
    }
  }
  close(listener);
  return comm->is_aborted ? ncclInternalError : ncclSuccess;
}

// Freeing device memory waits for the whole device, other communicators' kernels included.
ncclResult_t reclaim(ncclComm_t comm) {
  clear_job(comm);
  synchronize_device(comm->device);
  for (auto& sockets : comm->sockets) {
    for (int fd : sockets) {
      if (fd >= 0) close(fd);
    }
  }
  delete comm;
  count_live(-1);
  return ncclSuccess;
}

}  // namespace

EXPORT long standin_communicators() { return communicators; }

EXPORT ncclResult_t ncclGetVersion(int* version) {
  *version = is_injected("old-nccl") ? 21805 : is_injected("nccl-2.26") ? 22602 : 23007;
  return ncclSuccess;
}
EXPORT const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "refused by the stand-in";
}
EXPORT const char* ncclGetLastError(ncclComm_t) { return ""; }

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  snprintf(id->internal, sizeof id->internal, "nccl-standin-%08x%08x", random(), random());
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t* config) {
  if (current_device() < 0) misuse("a communicator was made without a current context");
  if (config->magic != 0xcafebeef || config->size != offsetof(ncclConfig_t, trafficClass) + 4 ||
      config->netName) {
    return ncclInvalidArgument;
  }
  for (int unset : {config->cgaClusterSize, config->minCTAs, config->maxCTAs, config->splitShare,
                    config->trafficClass}) {
    if (unset != INT_MIN) return ncclInvalidArgument;
  }
  ncclComm_t comm = *out = new ncclComm{rank, size, current_device(), config->blocking != 0};
  comm->sockets.assign(size, {-1, -1, -1});
  count_live(1), communicators++;
  return start(comm, [=] { return connect_all(comm, id); });
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  ncclConfig_t blocking{offsetof(ncclConfig_t, trafficClass) + 4, 0xcafebeef, 0, 1, INT_MIN,
                        INT_MIN, INT_MIN, nullptr, INT_MIN, INT_MIN};
  return ncclCommInitRankConfig(out, size, id, rank, &blocking);
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  Exclusive exclusive(comm);
  *state = comm->state;
  if (*state == ncclSuccess) *state = comm->network;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  Exclusive exclusive(comm);
  if (comm->state) misuse("a busy or failed communicator was asked for its size");
  clear_job(comm);
  return *count = comm->size, ncclSuccess;
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Exclusive exclusive(comm);
  if (comm->state || comm->network) misuse("a busy or failed communicator was finalized");
  return start(comm, [comm] {
    while (comm->finished != comm->launched) nap();
    while (is_injected("finalize-hangs") && !comm->is_aborted) nap();
    return ncclSuccess;
  });
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->is_in_call.exchange(true) || comm->state || comm->network) {
    misuse("a busy or failed communicator was destroyed");
  }
  while (is_injected("destroy-hangs")) nap();
  return reclaim(comm);
}

EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->is_in_call.exchange(true)) misuse("a communicator was aborted during another call");
  while (is_injected("abort-hangs")) nap();
  comm->is_aborted = true;
  return reclaim(comm);
}

EXPORT ncclResult_t ncclGroupStart() { return depth++, ncclSuccess; }
EXPORT ncclResult_t ncclGroupEnd() { return depth--, flush(); }

EXPORT ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction(in, out, count, 0, type, op, -1, comm, stream);
}

EXPORT ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduction(in, out, count, 0, type, op, root, comm, stream);
}

EXPORT ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction(in, out, count, count, type, op, -1, comm, stream);
}

EXPORT ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                                  ncclComm_t comm, cudaStream_t stream) {
  if (count == 0) return ncclSuccess;
  size_t bytes = count * size_of(type);
  Call work{comm, stream};
  for (int peer = 0; peer < comm->size; peer++) {
    char* to = static_cast<char*>(out) + peer * bytes;
    work.transfers.push_back(transfer(comm, peer, true, in, bytes));
    work.transfers.push_back(transfer(comm, peer, false, to, bytes));
  }
  return call(work);
}

EXPORT ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type,
                                  int root, ncclComm_t comm, cudaStream_t stream) {
  if (count == 0) return ncclSuccess;
  size_t bytes = count * size_of(type);
  Call work{comm, stream, {transfer(comm, root, false, out, bytes)}};
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) {
    work.transfers.push_back(transfer(comm, peer, true, in, bytes));
  }
  return call(work);
}

EXPORT ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  return message(transfer(comm, peer, true, in, count * size_of(type)), comm, stream);
}

EXPORT ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
  return message(transfer(comm, peer, false, out, count * size_of(type)), comm, stream);
}
