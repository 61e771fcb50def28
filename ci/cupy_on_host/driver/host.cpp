// Errors, the lock, and the calls of the package on_host.

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>

#include "driver.h"

// Weak, since a program other than Python may load this library.
extern "C" {
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void*);
}

namespace on_host {

Python python;
Counts counts;

namespace {

thread_local std::string last_error;
std::recursive_mutex mutex;
bool started, forked;
const int at_fork = pthread_atfork(nullptr, nullptr, [] { forked = started; });

// Queued work may need the GIL, so nobody waits while holding it.
void lock() {
  if (mutex.try_lock()) return;
  void* state = python_is_running() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  mutex.lock();
  if (state) PyEval_RestoreThread(state);
}

const char* name_of(int status, bool driver) {
#define BOTH(runtime, driver)      \
  {                                \
    runtime, { #runtime, #driver } \
  }
  static const std::map<int, std::pair<const char*, const char*>> names = {
      BOTH(cudaSuccess, CUDA_SUCCESS),
      BOTH(cudaErrorInvalidValue, CUDA_ERROR_INVALID_VALUE),
      BOTH(cudaErrorMemoryAllocation, CUDA_ERROR_OUT_OF_MEMORY),
      BOTH(cudaErrorInitializationError, CUDA_ERROR_NOT_INITIALIZED),
      BOTH(cudaErrorInsufficientDriver, CUDA_ERROR_UNKNOWN),
      BOTH(cudaErrorNoDevice, CUDA_ERROR_NO_DEVICE),
      BOTH(cudaErrorInvalidDevice, CUDA_ERROR_INVALID_DEVICE),
      BOTH(cudaErrorNoKernelImageForDevice, CUDA_ERROR_NO_BINARY_FOR_GPU),
      BOTH(cudaErrorInvalidResourceHandle, CUDA_ERROR_INVALID_HANDLE),
      BOTH(cudaErrorIllegalState, CUDA_ERROR_ILLEGAL_STATE),
      BOTH(cudaErrorSymbolNotFound, CUDA_ERROR_NOT_FOUND),
      BOTH(cudaErrorNotReady, CUDA_ERROR_NOT_READY),
      BOTH(cudaErrorIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS),
      BOTH(cudaErrorLaunchOutOfResources, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES),
      BOTH(cudaErrorNotSupported, CUDA_ERROR_NOT_SUPPORTED),
      BOTH(cudaErrorStreamCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      BOTH(cudaErrorStreamCaptureInvalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
      BOTH(cudaErrorStreamCaptureIsolation, CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
      BOTH(cudaErrorStreamCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
      BOTH(cudaErrorCapturedEvent, CUDA_ERROR_CAPTURED_EVENT)};
#undef BOTH
  const auto found = names.find(status);
  if (found == names.end()) return driver ? "CUDA_ERROR_UNKNOWN" : "cudaErrorUnknown";
  return driver ? found->second.second : found->second.first;
}

int missing() { return refuse(CUDA_ERROR_NOT_SUPPORTED, "the stand-in does not have this call"); }

}  // namespace

bool python_is_running() { return Py_IsInitialized && Py_IsInitialized(); }

int refuse(int status, std::string why) {
  last_error = std::move(why);
  return status;
}

int serve(const std::function<int()>& body) {
  if (forked) return refuse(cudaErrorInitializationError, "CUDA does not survive fork");
  lock();
  const std::lock_guard held(mutex, std::adopt_lock);
  started = true;
  return body();
}

cudaError_t releasing_call(const std::function<int()>& body) {
  return forked ? cudaSuccess : runtime_call(body);
}

}  // namespace on_host

using namespace on_host;

extern "C" {

void on_host_connect(Python callbacks) { python = callbacks; }
const Counts* on_host_counts() { return &counts; }
int on_host_refuse(int status, const char* why) { return refuse(status, why); }
int on_host_card() { return current_card; }
void on_host_fail(const char* why) { failure = why; }

int on_host_owner(const void* address, size_t bytes) {
  return serve([&] { return owner(address, bytes); });
}

long on_host_call(const char* name, const long* arguments) {
  return python_is_running() ? python.call(name, arguments) : 0;
}

// With `at_once`, work that is not captured runs now, after what it has to wait for.
int on_host_enqueue(cudaStream_t handle, long ticket, int at_once, int* captured) {
  return serve([&] {
    const auto stream = stream_of(handle);
    if (stream && stream->card != current_card) {
      return refuse(cudaErrorInvalidResourceHandle, "the stream is another card's");
    }
    *captured = stream && stream->capture;
    const int status = enqueue(stream, [=] { python.work(ticket); });
    if (!status && at_once && !*captured) run_until(end_of(stream));
    return status;
  });
}

const char* cudaGetErrorName(cudaError_t status) { return name_of(status, false); }
const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = name_of(status, true);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** why) {
  *why = last_error.c_str();
  return CUDA_SUCCESS;
}

// How NVIDIA's Python bindings, and so Numba, find each function.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  // They insist on finding many that they never call.
  if (!*function) *function = reinterpret_cast<void*>(missing);
  if (result) *result = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

}  // extern "C"
