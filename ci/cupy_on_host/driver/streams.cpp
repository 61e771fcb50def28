// The calls for streams and events.

#include <algorithm>

#include "driver.h"

using namespace on_host;

struct CUevent_st {
  int card;
  unsigned flags;
  Marks marks = {};  // none until it is recorded
  std::weak_ptr<Capture> capture = {};
  std::shared_ptr<double> time = {};
  int queries = 0;
};

namespace {

// An event is not ready until it has been asked about this often, so that a loop of queries ends.
constexpr int kPatience = 100;

int check_not_captured(const CUevent_st& event, const std::string& call) {
  const auto capture = event.capture.lock();
  if (!capture) return check_unsafe(call);
  return spoil(*capture, cudaErrorCapturedEvent, call + " on a captured event");
}

bool is_done(const CUevent_st& event) { return std::ranges::all_of(event.marks, is_reached); }

}  // namespace

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  return runtime_call([] {
    if (int status = check_card_not_capturing(current_card, "cudaDeviceSynchronize")) return status;
    run_card(current_card);
    return wait_for({});
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return runtime_call([&] {
    const auto stream = std::make_shared<Stream>(Stream{current_card, flags});
    streams[intptr_t(stream.get())] = stream;
    *handle = cudaStream_t(stream.get());
    return 0;
  });
}
cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, 0); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return cudaStreamCreateWithFlags(handle, flags);
}
cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    return stream ? (*flags = stream->flags, 0) : check_usable(stream);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return releasing_call([&] {
    const auto stream = stream_of(handle);
    if (!stream || stream->legacy) return refuse(cudaErrorInvalidResourceHandle, "no such stream");
    stream->destroyed = true;
    if (stream->tasks.empty()) streams.erase(intptr_t(handle));
    return 0;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (int status = check_usable(stream)) return status;
    if (int status = check_not_capturing(*stream, "cudaStreamSynchronize")) return status;
    enqueue(stream, [] {});
    return wait_for({end_of(stream)});
  });
}

// Each query lets one task run, so that a loop of them ends.
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return runtime_call([&]() -> int {
    const auto stream = stream_of(handle);
    if (int status = check_usable(stream)) return status;
    if (int status = check_not_capturing(*stream, "cudaStreamQuery")) return status;
    if (stream->tasks.empty()) return 0;
    run_until({stream, stream->done + 1});
    return cudaErrorNotReady;
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  return runtime_call([&] { return enqueue(stream_of(handle), [=] { function(argument); }); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call([&] { return *event = new CUevent_st{current_card, flags}, 0; });
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return releasing_call([&] { return delete event, 0; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (stream && stream->card != event->card) {
      return refuse(cudaErrorInvalidResourceHandle, "the event is another card's");
    }
    const auto time = std::make_shared<double>();
    if (int status = enqueue(stream, [=] { *time = busy_milliseconds; })) return status;
    const Marks marks = stream->capture ? Marks{} : Marks{end_of(stream)};
    *event = {event->card, event->flags, marks, stream->capture, time};
    return 0;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (int status = check_usable(stream)) return status;
    if (const auto capture = event->capture.lock()) {
      if (!stream->legacy) return stream->capture = capture, 0;
      return spoil(*capture, cudaErrorStreamCaptureImplicit, "the legacy stream joins a capture");
    }
    if (event->marks.empty()) return 0;
    if (!stream->capture) return enqueue(stream, [] {}, event->marks);
    return spoil(*stream->capture, cudaErrorStreamCaptureIsolation, "a wait for uncaptured work");
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return driver_call([&] {
    if (intptr_t(context) != event->card + 1) {
      return refuse(cudaErrorInvalidResourceHandle, "the event is another context's");
    }
    if (int status = check_card_not_capturing(event->card, "cuCtxRecordEvent")) return status;
    *event = {event->card, event->flags};
    for (const auto& [handle, stream] : streams) {
      if (stream->card == event->card) event->marks.push_back(end_of(stream));
    }
    return 0;
  });
}

CUresult cuCtxWaitEvent(CUcontext context, CUevent event) {
  return driver_call([&] {
    const int card = intptr_t(context) - 1;
    if (card < 0 || card >= card_count) return refuse(cudaErrorInvalidValue, "no such context");
    if (int status = check_card_not_capturing(card, "cuCtxWaitEvent")) return status;
    // All earlier barriers are behind a task that waits for them, so they need not pile up.
    const auto gate = std::make_shared<Stream>(Stream{card, cudaStreamNonBlocking});
    enqueue(gate, [] {}, event->marks);
    barriers[card] = {end_of(gate)};
    return 0;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call([&] {
    if (int status = check_not_captured(*event, "cudaEventSynchronize")) return status;
    return wait_for(event->marks);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call([&]() -> int {
    if (int status = check_not_captured(*event, "cudaEventQuery")) return status;
    if (++event->queries > kPatience) std::ranges::for_each(Marks(event->marks), run_until);
    return is_done(*event) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
  return runtime_call([&] {
    for (const CUevent_st* event : {first, last}) {
      if (event->marks.empty() || !event->time || event->flags & cudaEventDisableTiming) {
        return refuse(cudaErrorInvalidResourceHandle, "the event has no time");
      }
      if (!is_done(*event)) return refuse(cudaErrorNotReady, "nobody waited for the event");
    }
    *milliseconds = *last->time - *first->time;
    return 0;
  });
}

}  // extern "C"
