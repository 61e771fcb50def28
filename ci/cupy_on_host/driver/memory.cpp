// Device and pinned memory, and copies.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

namespace on_host {
namespace {

constexpr size_t kPage = 4096, kAlignment = 256, kPoisonLimit = 4 << 20;

struct Block {
  size_t size;
  int card;  // or kPinned
};
auto& blocks = *new std::map<char*, Block>;
size_t used[kMaxCards];

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

char* map_forbidden(void* address, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(address, size, PROT_NONE, flags, -1, 0));
}

// It ends at a page that cannot be touched, and starts as NaNs.
int allocate(void** address, size_t size, int card, const char* call) {
  if (int status = check_unsafe(call)) return status;
  *address = nullptr;
  if (!size) return 0;
  if (size > capacity - (card == kPinned ? 0 : used[card])) {
    return refuse(cudaErrorMemoryAllocation, "out of memory");
  }
  const size_t span = round_up(size, kPage);
  char* pages = map_forbidden(nullptr, span + kPage);
  if (pages == MAP_FAILED || mprotect(pages, span, PROT_READ | PROT_WRITE)) {
    return refuse(cudaErrorMemoryAllocation, "the host is out of memory");
  }
  char* start = pages + span - round_up(size, kAlignment);
  memset(start, 0xff, std::min(size, kPoisonLimit));
  if (card != kPinned) used[card] += size;
  blocks[start] = {size, card};
  *address = start;
  return 0;
}

// The addresses are never used again, so whatever still points there fails.
int release(void* address, const char* call) {
  if (!address) return 0;
  if (int status = check_unsafe(call)) return status;
  const auto entry = blocks.find(static_cast<char*>(address));
  if (entry == blocks.end()) return refuse(cudaErrorInvalidValue, "not an allocation");
  const Block block = entry->second;
  for (int card = 0; card < card_count; ++card) run_card(card);
  blocks.erase(static_cast<char*>(address));
  if (block.card != kPinned) used[block.card] -= block.size;
  map_forbidden((void*)(uintptr_t(address) / kPage * kPage), round_up(block.size, kPage));
  return 0;
}

// As in "API synchronization behavior", in the manual of CUDA's runtime.
int copy(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle,
         bool async) {
  if (!size) return 0;
  const int target = owner(to, 1), source = owner(from, 1);
  const bool to_card = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_card = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (!to || !from || owner(to, size) != target || owner(from, size) != source ||
      (to_card && target == kPageable) || (from_card && source == kPageable)) {
    return refuse(cudaErrorInvalidValue, "a copy reaches outside its allocation");
  }
  const auto stream = stream_of(handle);
  const bool captured = stream && stream->capture;
  std::shared_ptr<std::vector<char>> staged;
  if (source == kPageable && !captured) {
    staged = std::make_shared<std::vector<char>>((char*)from, (char*)from + size);
  }
  const int status = enqueue(stream, [=] {
    if (owner(to, size) != target || (!staged && owner(from, size) != source)) {
      failure = "a copy ran after its memory was freed";
    } else {
      memmove(to, staged ? staged->data() : from, size);
    }
  });
  const bool waits = async ? target == kPageable && !captured : target < 0 || source < 0;
  if (status || !waits) return status;
  // A synchronous copy from pageable memory waits for earlier work, but not for itself.
  return wait_for({{stream, end_of(stream).count - (staged && target >= 0)}});
}

}  // namespace

int owner(const void* address, size_t bytes) {
  auto after = blocks.upper_bound((char*)address);
  if (after == blocks.begin()) return kPageable;
  const auto& [start, block] = *--after;
  const size_t offset = (char*)address - start;
  return offset < block.size && bytes <= block.size - offset ? block.card : kPageable;
}

}  // namespace on_host

using namespace on_host;

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  return runtime_call([&] { return allocate(address, size, current_card, "cudaMalloc"); });
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return runtime_call([&] { return allocate(address, size, kPinned, "cudaHostAlloc"); });
}
cudaError_t cudaFree(void* address) {
  return releasing_call([&] { return release(address, "cudaFree"); });
}
cudaError_t cudaFreeHost(void* address) {
  return releasing_call([&] { return release(address, "cudaFreeHost"); });
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call([&] { return *free = capacity - used[current_card], *total = capacity, 0; });
}
CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  return runtime_call([&] {
    const int card = owner(address, 1);
    void* same = const_cast<void*>(address);
    if (card >= 0) *found = {cudaMemoryTypeDevice, card, same, nullptr};
    if (card == kPinned) *found = {cudaMemoryTypeHost, current_card, same, same};
    if (card == kPageable)
      *found = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, same};
    return 0;
  });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return runtime_call([&] { return copy(to, from, size, kind, nullptr, false); });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call([&] { return copy(to, from, size, kind, stream, true); });
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  return runtime_call([&] {
    if (!size) return 0;
    if (owner(to, size) != current_card) {
      return refuse(cudaErrorInvalidValue, "a memset reaches outside this card's memory");
    }
    return enqueue(stream_of(stream), [=, card = current_card] {
      if (owner(to, size) == card) {
        memset(to, byte, size);
      } else {
        failure = "a memset ran after its memory was freed";
      }
    });
  });
}
cudaError_t cudaMemset(void* to, int byte, size_t size) {
  return cudaMemsetAsync(to, byte, size, nullptr);
}

}  // extern "C"
