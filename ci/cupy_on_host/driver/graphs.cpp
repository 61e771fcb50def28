// Capturing a stream's work as a graph, and what is forbidden meanwhile.

#include "driver.h"

using namespace on_host;

struct CUgraph_st {
  std::shared_ptr<std::vector<Work>> works;
  int card;
};
struct CUgraphExec_st : CUgraph_st {};

namespace on_host {
namespace {

// The capture of the first stream that `matters`, or null.
Capture* find_capture(const std::function<bool(const Stream&)>& matters) {
  for (const auto& [handle, stream] : streams) {
    if (stream->capture && matters(*stream)) return stream->capture.get();
  }
  return nullptr;
}

Capture* capture_that_blocks_legacy(int card) {
  return find_capture([&](auto& s) { return s.card == card && s.blocks_with_legacy(); });
}

int forbid(Capture* capture, const std::string& call) {
  return capture ? spoil(*capture, cudaErrorStreamCaptureUnsupported, call + " during a capture")
                 : 0;
}

}  // namespace

int spoil(Capture& capture, int status, const std::string& why) {
  if (capture.broken.empty()) capture.broken = why;
  return refuse(status, why);
}

int check_not_capturing(const Stream& stream, const std::string& call) {
  return forbid(stream.capture.get(), call);
}

int check_card_not_capturing(int card, const std::string& call) {
  return forbid(find_capture([&](auto& s) { return s.card == card; }), call);
}

int check_legacy_is_free(int card) {
  Capture* capture = capture_that_blocks_legacy(card);
  if (!capture) return 0;
  return spoil(*capture, cudaErrorStreamCaptureImplicit, "the legacy stream waits for a capture");
}

int check_unsafe(const std::string& call) {
  const auto objects = [](const Stream& s) {
    return s.capture->mode == cudaStreamCaptureModeGlobal ||
           (s.capture->mode == cudaStreamCaptureModeThreadLocal &&
            s.capture->thread == std::this_thread::get_id());
  };
  return forbid(find_capture(objects), call);
}

}  // namespace on_host

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (!stream || stream->legacy) {
      return refuse(cudaErrorStreamCaptureUnsupported, "this stream cannot capture");
    }
    if (stream->capture) return refuse(cudaErrorIllegalState, "the stream is capturing already");
    stream->capture.reset(new Capture{{}, mode, std::this_thread::get_id(), stream.get()});
    ++counts.captures;
    return 0;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (!stream) return check_usable(stream);
    if (stream->legacy && capture_that_blocks_legacy(stream->card)) {
      return refuse(cudaErrorStreamCaptureImplicit, "the legacy stream would wait for a capture");
    }
    *status = !stream->capture                  ? cudaStreamCaptureStatusNone
              : stream->capture->broken.empty() ? cudaStreamCaptureStatusActive
                                                : cudaStreamCaptureStatusInvalidated;
    return 0;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    const auto capture = stream ? stream->capture : nullptr;
    if (!capture || capture->origin != stream.get()) {
      return refuse(cudaErrorIllegalState, "no capture began here");
    }
    for (const auto& [_, other] : streams) {
      if (other->capture == capture) other->capture = nullptr;
    }
    if (!capture->broken.empty()) {
      return refuse(cudaErrorStreamCaptureInvalidated, "the capture failed: " + capture->broken);
    }
    const auto works = std::make_shared<std::vector<Work>>(std::move(capture->works));
    *graph = new CUgraph_st{works, stream->card};
    return 0;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  return runtime_call([&] { return *made = new CUgraphExec_st{*graph}, 0; });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return releasing_call([&] { return delete graph, 0; });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return releasing_call([&] { return delete graph, 0; });
}
cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  return runtime_call([&] {
    const auto stream = stream_of(handle);
    if (int status = check_usable(stream)) return status;
    if (int status = check_not_capturing(*stream, "cudaGraphLaunch")) return status;
    if (stream->card != graph->card) {
      return refuse(cudaErrorInvalidValue, "the graph is another card's");
    }
    ++counts.graphs;
    return enqueue(stream, [works = graph->works] {
      for (const Work& work : *works) {
        if (failure.empty()) work();
      }
    });
  });
}

}  // extern "C"
