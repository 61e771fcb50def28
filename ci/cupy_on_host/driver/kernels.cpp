// Modules and launches. A module's image is the text that on_host/compiler.py made for a cubin.

#include <xmmintrin.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

using namespace on_host;

struct CUfunc_st {
  // Filled in by on_host/compiler.py.
  const char* (*launch)(void* kernel, void** arguments, const unsigned* shape, size_t shared, int);
  void* kernel;
  int (*parameter_size)(int position);  // 0 past the last
  int architecture, registers, static_shared, launch_bound, flushes_subnormals;
  char name[128];

  int card, dynamic_shared;
  std::weak_ptr<void> loaded;
};

struct CUmod_st {
  std::string image;
  int card;
  std::shared_ptr<void> loaded = std::make_shared<int>();
  std::map<std::string, CUfunc_st> functions = {};
};

namespace {

constexpr unsigned kFlushToZero = 0x8040;  // of results and of operands, in MXCSR

// Each quarter of a multiprocessor has 16,384 registers, and a thread takes them in eights.
int threads_with_registers(const CUfunc_st& function) {
  const int registers = (std::max(function.registers, 1) + 7) / 8 * 8;
  return std::min(1024, 16384 / (32 * registers) * 4 * 32);
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return driver_call([&] { return *module = new CUmod_st{(const char*)image, current_card}, 0; });
}

// Launches that are queued still run, but a graph that holds one is broken.
CUresult cuModuleUnload(CUmodule module) {
  return CUresult(releasing_call([&] { return module->loaded = nullptr, 0; }));
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
  CUfunc_st function = {};
  if (int status = python.build(module->image.c_str(), name, &function)) return CUresult(status);
  function.card = module->card;
  function.dynamic_shared = kDefaultShared - function.static_shared;
  function.loaded = module->loaded;
  return driver_call([&] {
    if (function.architecture / 10 != model.architecture / 10 ||
        function.architecture > model.architecture) {
      return refuse(cudaErrorNoKernelImageForDevice, "the cubin is for another architecture");
    }
    *found = &module->functions.try_emplace(name, function).first->second;
    return 0;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction f) {
  std::map<int, int> values = {
      {CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
       std::min(threads_with_registers(*f), f->launch_bound)},
      {CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, f->static_shared},
      {CU_FUNC_ATTRIBUTE_NUM_REGS, f->registers},
      {CU_FUNC_ATTRIBUTE_BINARY_VERSION, f->architecture},
      {CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, f->dynamic_shared}};
  *value = values[attribute];
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  return driver_call([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return 0;
    if (value < 0 || value > model.max_shared - f->static_shared) {
      return refuse(cudaErrorInvalidValue, std::string(f->name) + ": too much shared memory");
    }
    f->dynamic_shared = value;
    return 0;
  });
}

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream handle,
                        void** arguments, void**) {
  return driver_call([&] {
    const std::string name = f->name;
    const auto stream = stream_of(handle);
    const size_t threads = size_t(bx) * by * bz;
    if (f->card != current_card || (stream && stream->card != current_card)) {
      return refuse(cudaErrorInvalidResourceHandle, name + ": it or the stream is another card's");
    }
    if (!gx || !gy || !gz || gx > 2147483647 || gy > 65535 || gz > 65535 || !threads || bz > 64 ||
        threads > size_t(f->launch_bound)) {
      return refuse(cudaErrorInvalidValue, name + ": the grid or the block is out of range");
    }
    if (shared > unsigned(f->dynamic_shared)) {
      return refuse(cudaErrorInvalidValue, name + ": too much shared memory");
    }
    if (int(threads) > threads_with_registers(*f)) {
      return refuse(cudaErrorLaunchOutOfResources, name + ": too many registers");
    }

    std::vector<std::vector<max_align_t>> values;
    for (int i = 0; const int size = f->parameter_size(i); ++i) {
      memcpy(values.emplace_back(size / sizeof(max_align_t) + 1).data(), arguments[i], size);
    }
    const bool captured = stream && stream->capture;
    counts.kernels += !captured;
    return enqueue(stream, [=]() mutable {
      if (captured && f->loaded.expired()) return void(failure = name + ": its module is unloaded");
      std::vector<void*> addresses;
      for (auto& value : values) addresses.push_back(value.data());
      const unsigned shape[] = {gx, gy, gz, bx, by, bz}, modes = _mm_getcsr();
      if (f->flushes_subnormals) _mm_setcsr(modes | kFlushToZero);
      const char* why = f->launch(f->kernel, addresses.data(), shape, shared, 0);
      _mm_setcsr(modes);
      if (why) failure = name + ": " + why;
    });
  });
}

}  // extern "C"
