// The few CANN functions whose results MindSpore depends on. builder.py generates all others as no-ops.
// Device memory is host memory, so copies work and a kernel's output stays as it was allocated.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

constexpr uint32_t kDeviceCount = 8;
constexpr size_t kDeviceMemoryBytes = size_t{32} << 30;
constexpr int kSuccess = 0;
constexpr int kQueueEmpty = 207013;
constexpr int kDeviceToHost = 2;
constexpr int kHcclFloat32 = 4;
constexpr int kPollMicroseconds = 20000;
int current_device = 0;

// One line in the file that ASCEND_STUB_LOG names. Appends of one write are atomic across processes.
void LogCall(const std::string &text) {
  const char *path = getenv("ASCEND_STUB_LOG");
  int descriptor = path ? open(path, O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
  if (descriptor >= 0) {
    std::string line = text + "\n";
    [[maybe_unused]] ssize_t count = write(descriptor, line.data(), line.size());
    close(descriptor);
  }
}

// Untouched pages cost nothing, so MindSpore may reserve a whole device's memory.
int ReserveMemory(void **address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, size + getpagesize(), PROT_READ | PROT_WRITE, flags, -1, 0);
  return *address == MAP_FAILED;
}

int CreateHandle(void **handle) {
  *handle = new char;
  return kSuccess;
}

int CopyMemory(void *destination, const void *source, size_t size) {
  memmove(destination, source, size);
  return kSuccess;
}

template <typename T>
int StoreResult(T *result, T value) {
  *result = value;
  return kSuccess;
}

}  // namespace

extern "C" {

const char *aclrtGetSocName() { return getenv("TIERKIT_DRY_RUN"); }
const char *aclGetRecentErrMsg() { return ""; }
int aclrtGetDeviceCount(uint32_t *count) { return StoreResult(count, kDeviceCount); }
int aclrtGetDevice(int *device) { return StoreResult(device, current_device); }
int aclrtSetDevice(int device) {
  LogCall("device " + std::to_string(device));
  return StoreResult(&current_device, device);
}

int aclrtGetMemInfo(int, size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = kDeviceMemoryBytes;
  return StoreResult(total_bytes, kDeviceMemoryBytes);
}
int aclrtMalloc(void **address, size_t size) { return ReserveMemory(address, size); }
int aclrtMallocAlign32(void **address, size_t size) { return ReserveMemory(address, size); }
int aclrtMallocHost(void **address, size_t size) { return ReserveMemory(address, size); }
int aclrtReserveMemAddress(void **address, size_t size) { return ReserveMemory(address, size); }
int aclrtMemcpy(void *to, size_t, const void *from, size_t size, int direction) {
  // A single byte for the host is a branch's condition. False is valid, and ends every loop.
  const char zero = 0;
  return CopyMemory(to, size == 1 && direction == kDeviceToHost ? &zero : from, size);
}
int aclrtMemcpyAsync(void *to, size_t limit, const void *from, size_t size, int direction) {
  return aclrtMemcpy(to, limit, from, size, direction);
}
int memcpy_s(void *to, size_t, const void *from, size_t size) { return CopyMemory(to, from, size); }
int memset_s(void *address, size_t, int value, size_t size) {
  memset(address, value, size);
  return kSuccess;
}

int aclrtMallocPhysical(void **handle) { return CreateHandle(handle); }
int aclrtCreateContext(void **handle) { return CreateHandle(handle); }
int aclrtCreateStream(void **handle) { return CreateHandle(handle); }
int aclrtCreateStreamWithConfig(void **handle) { return CreateHandle(handle); }
int aclrtCreateEvent(void **handle) { return CreateHandle(handle); }
int aclrtCreateEventWithFlag(void **handle) { return CreateHandle(handle); }
int aclrtCreateEventExWithFlag(void **handle) { return CreateHandle(handle); }
int aclrtGetCurrentContext(void **handle) { return StoreResult<void *>(handle, &current_device); }

// Work is always complete, and nothing ever arrives from the device.
int aclrtQueryEventStatus(void *, int *status) { return StoreResult(status, 1); }
int aclrtStreamQuery(void *, int *status) { return StoreResult(status, 0); }
int aclrtProcessReport() { return usleep(kPollMicroseconds); }
int acltdtReceiveTensor() {
  usleep(kPollMicroseconds);
  return kQueueEmpty;
}

// The identifier that rank 0 sends to the others is the path of a file, to which each rank appends one byte.
int HcclGetRootInfo(char *identifier) {
  std::string path = std::string(getenv("ASCEND_HOME_PATH")) + "/ranks-" + std::to_string(getpid());
  unlink(path.c_str());
  return CopyMemory(identifier, path.c_str(), path.size() + 1);
}

// Rank 0 must wait for the others, since MindSpore withdraws the identifier when this returns.
int HcclCommInitRootInfoConfig(uint32_t rank_count, const char *identifier, uint32_t rank, const void *,
                               void **handle) {
  LogCall("rank " + std::to_string(rank) + " of " + std::to_string(rank_count));
  int descriptor = open(identifier, O_WRONLY | O_APPEND | O_CREAT, 0600);
  if (write(descriptor, "+", 1) != 1) {
    return errno;
  }
  if (rank == 0) {
    while (lseek(descriptor, 0, SEEK_END) < rank_count) {
      usleep(kPollMicroseconds);
    }
    unlink(identifier);
  }
  close(descriptor);
  return CreateHandle(handle);
}

// As among one rank, so that counts which the ranks add up stay positive. Only float32 is copied.
int HcclAllReduce(void *from, void *to, uint64_t count, int data_type) {
  return data_type == kHcclFloat32 ? CopyMemory(to, from, count * sizeof(float)) : kSuccess;
}

// 0 keeps float32, and the other values allow or force a narrower type.
int aclnnMmGetWorkspaceSize(void *, void *, void *, int8_t math_type) {
  LogCall("matmul_math_type " + std::to_string(math_type));
  return kSuccess;
}

}  // extern "C"

namespace ge {

uint32_t GEInitialize(const std::map<std::string, std::string> &options) {
  auto option = options.find("ge.exec.allow_hf32");
  LogCall("allow_hf32 " + (option == options.end() ? "default" : option->second));
  return kSuccess;
}

// MindSpore's inlined code registers its error codes in this object.
struct StatusFactory {
  static StatusFactory *Instance();
  std::map<uint32_t, std::string> descriptions;
};

StatusFactory *StatusFactory::Instance() {
  static auto *instance = new StatusFactory;
  return instance;
}

}  // namespace ge
