// The cards, which the environment describes. A card's context is its number plus one.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "driver.h"

namespace on_host {
namespace {

// The limits are those of "Compute Capabilities" in CUDA's programming guide.
constexpr Model kModels[] = {
    {70, "V100", 80, 2048, 96 << 10},       {75, "T4", 40, 1024, 64 << 10},
    {80, "A100", 108, 2048, 163 << 10},     {86, "RTX 3090", 82, 1536, 99 << 10},
    {89, "RTX 4090", 128, 1536, 99 << 10},  {90, "H100", 132, 2048, 227 << 10},
    {120, "RTX 5090", 170, 1536, 99 << 10},
};

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

Model chosen_model() {
  for (const Model& each : kModels) {
    if (each.architecture == setting("CUPY_ON_HOST_ARCH", 90)) return each;
  }
  fputs("CUPY_ON_HOST_ARCH must be 70, 75, 80, 86, 89, 90 or 120\n", stderr);
  exit(2);
}

const int driver_version = setting("CUPY_ON_HOST_DRIVER", CUDA_VERSION);
thread_local std::vector<int> pushed_cards;

int check_card(int card) {
  if (driver_version / 1000 < CUDA_VERSION / 1000) {
    return refuse(cudaErrorInsufficientDriver, "the driver is older than the runtime");
  }
  if (!card_count) return refuse(cudaErrorNoDevice, "there is no card");
  return card >= 0 && card < card_count ? 0 : refuse(cudaErrorInvalidDevice, "no such card");
}

int use_card(int card) {
  if (int status = check_card(card)) return status;
  current_card = card;
  return 0;
}

CUcontext context_of(int card) { return CUcontext(intptr_t(card + 1)); }
int card_of(CUcontext context) { return intptr_t(context) - 1; }

void write_name(char* text, size_t size) {
  snprintf(text, size, "stand-in for an NVIDIA %s", model.name);
}

}  // namespace

const Model model = chosen_model();
const int card_count = std::min<long>(setting("CUPY_ON_HOST_CARDS", 1), kMaxCards);
const size_t capacity = setting("CUPY_ON_HOST_MIB", 4096) << 20;
thread_local int current_card;

}  // namespace on_host

using namespace on_host;

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) { return *version = driver_version, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call([&] { return *count = card_count, check_card(0); });
}
cudaError_t cudaGetDevice(int* card) {
  return runtime_call([&] { return *card = current_card, check_card(0); });
}
cudaError_t cudaSetDevice(int card) {
  return runtime_call([&] { return use_card(card); });
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int card) {
  snprintf(text, size, "0000:%02x:00.0", card + 1);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int card) {
  *found = {.totalGlobalMem = capacity,
            .sharedMemPerBlock = kDefaultShared,
            .regsPerBlock = 65536,
            .warpSize = 32,
            .maxThreadsPerBlock = 1024,
            .maxThreadsDim = {1024, 1024, 64},
            .maxGridSize = {2147483647, 65535, 65535},
            .major = model.architecture / 10,
            .minor = model.architecture % 10,
            .multiProcessorCount = model.multiprocessors,
            .unifiedAddressing = 1,
            .maxThreadsPerMultiProcessor = model.resident_threads,
            .sharedMemPerBlockOptin = size_t(model.max_shared)};
  write_name(found->name, sizeof found->name);
  return runtime_call([&] { return check_card(card); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int card) {
  cudaDeviceProp found;
  const cudaError_t status = cudaGetDeviceProperties(&found, card);
  std::map<int, int> values = {
      {cudaDevAttrMaxThreadsPerBlock, found.maxThreadsPerBlock},
      {cudaDevAttrMaxBlockDimX, found.maxThreadsDim[0]},
      {cudaDevAttrMaxBlockDimY, found.maxThreadsDim[1]},
      {cudaDevAttrMaxBlockDimZ, found.maxThreadsDim[2]},
      {cudaDevAttrMaxGridDimX, found.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, found.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, found.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, found.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, found.sharedMemPerBlockOptin},
      {cudaDevAttrMaxRegistersPerBlock, found.regsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, found.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, found.multiProcessorCount},
      {cudaDevAttrWarpSize, found.warpSize},
      {cudaDevAttrComputeCapabilityMajor, found.major},
      {cudaDevAttrComputeCapabilityMinor, found.minor},
      {cudaDevAttrUnifiedAddressing, found.unifiedAddressing}};
  *value = values[attribute];
  return status;
}

// Only cuGetProcAddress finds it by its plain name. NVRTC must not, or it would go on to use the
// driver's private tables.
CUresult cuInit_v2(unsigned) {
  return driver_call([] { return check_card(0); });
}
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int card) {
  return driver_call([&] { return *device = card, check_card(card); });
}
CUresult cuDeviceGetName(char* text, int size, CUdevice) {
  return write_name(text, size), CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid* id, CUdevice card) {
  return memset(id, card + 1, sizeof *id), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), card));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  return driver_call([&] { return *context = context_of(card), check_card(card); });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* card) { return *card = current_card, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = context_of(current_card), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call([&] { return use_card(card_of(context)); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  pushed_cards.push_back(current_card);
  return cuCtxSetCurrent(context);
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context) *context = context_of(current_card);
  if (!pushed_cards.empty()) current_card = pushed_cards.back(), pushed_cards.pop_back();
  return CUDA_SUCCESS;
}

}  // extern "C"
