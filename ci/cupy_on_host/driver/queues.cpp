// Each stream's queue of tasks, and the rules that say when a task runs.

#include <atomic>
#include <chrono>
#include <utility>

#include "driver.h"

namespace on_host {

std::map<intptr_t, StreamPointer>& streams = *new std::map<intptr_t, StreamPointer>;
Marks barriers[kMaxCards];
std::string failure;
double busy_milliseconds;

namespace {

// A real launch also blocks once this many are queued.
constexpr size_t kQueueLimit = 1024;

// The default streams have negative keys: one for each card, and one for each card and thread.
intptr_t default_key(bool legacy) {
  static std::atomic<intptr_t> threads;
  thread_local const intptr_t thread = ++threads;
  return -1 - current_card - (legacy ? 0 : thread * kMaxCards);
}

}  // namespace

StreamPointer stream_of(cudaStream_t handle) {
  const bool legacy = !handle || handle == cudaStreamLegacy;
  if (legacy || handle == cudaStreamPerThread) {
    auto& stream = streams[default_key(legacy)];
    return stream ? stream : stream = std::make_shared<Stream>(Stream{current_card, 0, legacy});
  }
  const auto found = streams.find(intptr_t(handle));
  return found == streams.end() || found->second->destroyed ? nullptr : found->second;
}

Mark end_of(const StreamPointer& stream) { return {stream, stream->done + stream->tasks.size()}; }

bool is_reached(const Mark& mark) { return mark.stream->done >= mark.count; }

int check_usable(const StreamPointer& stream) {
  if (!stream) return refuse(cudaErrorInvalidResourceHandle, "no such stream");
  return stream->legacy ? check_legacy_is_free(stream->card) : 0;
}

int enqueue(const StreamPointer& stream, Work work, Marks after) {
  if (int status = check_usable(stream)) return status;
  if (const auto& capture = stream->capture) {
    if (!capture->broken.empty()) {
      return refuse(cudaErrorStreamCaptureInvalidated, "the capture failed: " + capture->broken);
    }
    capture->works.push_back(std::move(work));
    return 0;
  }
  for (const auto& [handle, other] : streams) {
    const bool waits = stream->legacy ? other->blocks_with_legacy()
                                      : other->legacy && stream->blocks_with_legacy();
    if (waits && other->card == stream->card && !other->tasks.empty()) {
      after.push_back(end_of(other));
    }
  }
  Marks& barrier = barriers[stream->card];
  std::erase_if(barrier, is_reached);
  after.insert(after.end(), barrier.begin(), barrier.end());

  static size_t serial;
  stream->tasks.push_back({std::move(work), std::move(after), ++serial});
  if (stream->tasks.size() > kQueueLimit) run_until({stream, stream->done + 1});
  return 0;
}

void run_until(const Mark& mark) {
  Stream& stream = *mark.stream;
  while (!is_reached(mark) && !stream.tasks.empty() && python_is_running()) {
    const Task task = std::move(stream.tasks.front());
    stream.tasks.pop_front();
    for (const Mark& earlier : task.after) run_until(earlier);
    const auto start = std::chrono::steady_clock::now();
    if (failure.empty()) task.work();
    busy_milliseconds += (std::chrono::steady_clock::now() - start).count() / 1e6;
    ++stream.done;
  }
}

// The streams take turns, task by task, starting with the one that was given work last.
void run_card(int card) {
  std::map<size_t, Mark, std::greater<>> busy;
  for (const auto& [handle, stream] : streams) {
    if (stream->card == card && !stream->tasks.empty()) {
      busy[stream->tasks.back().serial] = end_of(stream);
    }
  }
  while (!busy.empty() && python_is_running()) {
    for (const auto& [serial, mark] : busy) run_until({mark.stream, mark.stream->done + 1});
    std::erase_if(busy, [](auto& entry) { return entry.second.stream->tasks.empty(); });
  }
  std::erase_if(streams, [](auto& s) { return s.second->destroyed && s.second->tasks.empty(); });
}

int wait_for(const Marks& marks) {
  ++counts.waits;
  for (const Mark& mark : marks) run_until(mark);
  return failure.empty() ? 0 : refuse(cudaErrorIllegalAddress, std::exchange(failure, {}));
}

}  // namespace on_host
