// libcuda.so.1 for a machine with no GPU: the calls of CUDA's runtime and driver that CuPy makes.
//
// Work is queued on its stream and runs as late as CUDA allows, which is when the host waits for
// it. So a missing wait, or a wrong stream, gives a wrong result.
//
// The runtime and the driver number the errors that they share alike, so a status is a plain int.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace on_host {

// host.cpp: errors, the lock, and the way to Python

struct Python {
  int (*build)(const char* image, const char* name, CUfunc_st* function);
  void (*work)(long ticket);
  long (*call)(const char* name, const long* arguments);
};
extern Python python;
bool python_is_running();

// What has been asked of the driver so far, for tests. As `Counts` in on_host/driver.py.
struct Counts {
  long kernels, graphs, captures, waits;
};
extern Counts counts;

// Gives `status`, and keeps `why` as the text of this thread's last error.
int refuse(int status, std::string why);

// Runs one call of the API, alone.
int serve(const std::function<int()>& body);
inline cudaError_t runtime_call(const std::function<int()>& body) {
  return cudaError_t(serve(body));
}
inline CUresult driver_call(const std::function<int()>& body) { return CUresult(serve(body)); }
// The same for a destructor, which has nothing to do in a forked child.
cudaError_t releasing_call(const std::function<int()>& body);

// cards.cpp

struct Model {
  int architecture;
  const char* name;
  int multiprocessors, resident_threads, max_shared;
};
constexpr int kMaxCards = 8, kDefaultShared = 48 << 10;
extern const Model model;
extern const int card_count;
extern const size_t capacity;
extern thread_local int current_card;

// memory.cpp

constexpr int kPinned = -1, kPageable = -2;
// The card whose allocation holds all these bytes, or else one of the two above.
int owner(const void* address, size_t bytes);

// queues.cpp: when work runs

using Work = std::function<void()>;
struct Stream;
using StreamPointer = std::shared_ptr<Stream>;

// The first `count` tasks of a stream.
struct Mark {
  StreamPointer stream;
  size_t count;
};
using Marks = std::vector<Mark>;

struct Task {
  Work work;
  Marks after;
  size_t serial;
};

struct Capture {
  std::vector<Work> works;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Stream* origin;
  std::string broken;  // why, if it is
};

struct Stream {
  int card;
  unsigned flags;
  bool legacy = false, destroyed = false;
  std::deque<Task> tasks;
  size_t done = 0;
  std::shared_ptr<Capture> capture;

  bool blocks_with_legacy() const { return !legacy && !(flags & cudaStreamNonBlocking); }
};

extern std::map<intptr_t, StreamPointer>& streams;  // by handle
extern Marks barriers[kMaxCards];                   // what all later work on a card waits for
extern std::string failure;                         // of some task, until a wait reports it
extern double busy_milliseconds;

StreamPointer stream_of(cudaStream_t handle);  // null if there is none
Mark end_of(const StreamPointer& stream);
bool is_reached(const Mark& mark);
int check_usable(const StreamPointer& stream);
int enqueue(const StreamPointer& stream, Work work, Marks after = {});
void run_until(const Mark& mark);
void run_card(int card);
int wait_for(const Marks& marks);

// graphs.cpp: what a capture forbids. Each gives a status, and breaks the capture if it objects.

int spoil(Capture& capture, int status, const std::string& why);
int check_not_capturing(const Stream& stream, const std::string& call);
int check_card_not_capturing(int card, const std::string& call);
int check_legacy_is_free(int card);
int check_unsafe(const std::string& call);  // which only a relaxed capture permits

}  // namespace on_host
