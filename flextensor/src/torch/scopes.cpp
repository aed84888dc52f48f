// libtorch's thread-local modes that tch cannot reach: reports of allocations, and autocast. ffi.rs declares these.

#include <ATen/autocast_mode.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace {

using namespace torch::profiler::impl;

struct Allocation {
    void* address;
    int64_t bytes;
    int device;
};

// Allocators report to whatever stands in the profiler's place, which the autograd engine carries to its threads.
struct Log final : ProfilerStateBase {
    std::vector<Allocation> allocations;
    c10::DebugInfoBase* outer = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE);

    explicit Log(bool is_on) : ProfilerStateBase(ProfilerConfig(ProfilerState::Disabled, false, is_on)) {}

    ActiveProfilerType profilerType() override { return ActiveProfilerType::NONE; }

    void reportMemoryUsage(void* address, int64_t bytes, size_t allocated, size_t reserved, c10::Device device) override {
        // CUDA's allocator reports without asking.
        if (!memoryProfilingEnabled()) return;
        std::lock_guard lock(state_mutex_);
        allocations.push_back({address, bytes, device.is_cpu() ? -1 : device.index()});
        if (auto* log = dynamic_cast<Log*>(outer)) log->reportMemoryUsage(address, bytes, allocated, reserved, device);
    }

    void end(void (*callback)(void*, const Allocation*), void* context) {
        std::lock_guard lock(state_mutex_);
        outer = nullptr;
        for (auto& allocation : std::exchange(allocations, {})) callback(context, &allocation);
    }
};

struct Logging {
    std::shared_ptr<Log> log;
    c10::DebugInfoGuard guard{c10::DebugInfoKind::PROFILER_STATE, log};
};

struct Autocast {
    bool is_cuda, is_on, caches;
    int kind;
};

} // namespace

extern "C" {

Logging* ft_log_begin(bool is_on) noexcept { return new Logging{std::make_shared<Log>(is_on)}; }

void ft_log_end(Logging* logging, void (*callback)(void*, const Allocation*), void* context) noexcept {
    logging->log->end(callback, context);
    delete logging;
}

void ft_autocast_swap(Autocast* mode) noexcept {
    using namespace at::autocast;
    auto device = mode->is_cuda ? at::kCUDA : at::kCPU;
    auto old = Autocast{mode->is_cuda, is_autocast_enabled(device), is_autocast_cache_enabled(),
                        static_cast<int>(get_autocast_dtype(device))};
    set_autocast_enabled(device, mode->is_on);
    set_autocast_cache_enabled(mode->caches);
    set_autocast_dtype(device, static_cast<at::ScalarType>(mode->kind));
    *mode = old;
}

} // extern "C"
