// libtorch's global and thread-local state: its version, threads, allocators, generators and autocast mode.

#include "glue.h"

#include <ATen/Parallel.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/TensorIterator.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/headeronly/version.h>

using namespace flextensor;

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

struct Twister {
    std::array<uint32_t, at::MERSENNE_STATE_N> words;
    uint32_t used;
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

void ft_versions(uint64_t* built, uint64_t* loaded) noexcept {
    *built = TORCH_ABI_VERSION;
    *loaded = aoti_torch_abi_version();
}

// `at::parallel_for` is inline and would need OpenMP here. An iterator over a byte for each index reaches the same threads.
bool ft_is_in_parallel_region() noexcept { return at::in_parallel_region(); }

const char* ft_parallel(size_t count, void (*callback)(const void*, size_t, size_t), const void* context) noexcept {
    return guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(ENTRY);
        auto indices = at::empty(count, at::TensorOptions(at::kByte));
        auto* first = static_cast<char*>(indices.data_ptr());
        auto run = [&](char** at, const int64_t*, int64_t length, int64_t) { callback(context, *at - first, length); };
        at::TensorIterator::borrowing_nullary_op(indices).for_each(run, 1);
    });
}

const char* ft_empty_cache() noexcept {
    return guarded([] { at::accelerator::emptyCache(); });
}

const char* ft_allocator_bytes(int index, int64_t* allocated, int64_t* reserved, int64_t* peak) noexcept {
    return guarded([&] {
        auto stats = at::accelerator::getDeviceStats(index);
        *allocated = stats.allocated_bytes[0].current;
        *reserved = stats.reserved_bytes[0].current;
        *peak = stats.allocated_bytes[0].peak;
    });
}

bool ft_autocast_is_on(bool is_cuda, bool* is_in_region) noexcept {
    *is_in_region = at::autocast::increment_nesting() > 1;
    at::autocast::decrement_nesting();
    return at::autocast::is_autocast_enabled(is_cuda ? at::kCUDA : at::kCPU);
}

const char* ft_generator_default(int cuda_index, at::Generator** out) noexcept {
    auto device = cuda_index < 0 ? c10::Device(at::kCPU) : c10::Device(at::kCUDA, cuda_index);
    return guarded([&] { *out = new at::Generator(at::globalContext().defaultGenerator(device)); });
}

const char* ft_generator_copy(at::Generator* generator, at::Generator** out) noexcept {
    std::lock_guard lock(generator->mutex());
    return guarded([&] { *out = new at::Generator(generator->clone()); });
}

const char* ft_generator_assign(at::Generator* generator, const at::Generator* from) noexcept {
    c10::impl::ExcludeDispatchKeyGuard guard(ENTRY);
    std::lock_guard lock(generator->mutex());
    return guarded([&] { generator->set_state(from->get_state()); });
}

void ft_generator_free(at::Generator* generator) noexcept { delete generator; }

void ft_generator_twister(at::Generator* generator, Twister* twister, bool sets) noexcept {
    std::lock_guard lock(generator->mutex());
    auto* cpu = generator->get<at::CPUGeneratorImpl>();
    auto engine = cpu->engine();
    auto data = engine.data();
    if (sets) {
        data.state_ = twister->words;
        data.next_ = twister->used;
        data.left_ = at::MERSENNE_STATE_N + 1 - twister->used;
        engine.set_data(data);
        cpu->set_engine(engine);
    } else {
        *twister = {data.state_, static_cast<uint32_t>(at::MERSENNE_STATE_N + 1 - data.left_)};
    }
}

} // extern "C"
