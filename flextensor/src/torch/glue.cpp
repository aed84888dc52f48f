// What tch cannot reach in libtorch. It decides nothing; ffi.rs declares these functions and says what they do.

#include <ATen/DeviceAccelerator.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

namespace {

constexpr auto KEY = c10::DispatchKey::DeferredInit;

struct Call {
    c10::OperatorHandle op;
    c10::DispatchKeySet keys;
    torch::jit::Stack* stack;
    std::exception_ptr error;
};

// A call to be run later, and the placeholders that stand for its results.
struct Recording {
    c10::OperatorHandle op;
    torch::jit::Stack arguments;
    std::vector<at::Tensor> results;
};

struct Description {
    c10::StorageImpl* storage;
    void* tag;
    const void* identity;
    size_t storage_bytes, storage_owners, owners, item_bytes;
    int64_t offset;
    bool is_ours;
};

using TensorCallback = void (*)(void* context, size_t index, const at::Tensor*, c10::StorageImpl*, void* tag);

} // namespace

extern "C" void flextensor_operator(Call*, const void* schema);
extern "C" void flextensor_forget(void* tag);

namespace {

struct Managed final : c10::StorageImpl {
    void* tag = nullptr;

    Managed(size_t bytes, c10::Device device)
        : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, device), nullptr, false) {
        if (bytes == 0) return;
        release_data_and_set_meta_custom_data_ptr_error_msg_(
            "flextensor: the memory of an offloaded tensor cannot be read directly; read `tensor.copy()` instead, "
            "and save a model with `Offloaded::save`");
    }

    ~Managed() override {
        if (tag) flextensor_forget(tag);
    }
};

// libtorch has no public way to make a storage readable again. An explicit instantiation may name a private member.
bool c10::StorageImpl::*unreadable_flag();
template <bool c10::StorageImpl::*Member> struct Expose {
    friend bool c10::StorageImpl::*unreadable_flag() { return Member; }
};
template struct Expose<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void set_data(c10::StorageImpl* storage, c10::DataPtr data, bool readable) {
    // Setting the pointer refreshes a cached copy of the flag, so the flag goes first.
    storage->*unreadable_flag() = !readable;
    storage->set_data_ptr_noswap(std::move(data));
}

c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

Managed* ours(c10::StorageImpl* storage) {
    // The class is local to this file, so its type has one address. Comparing the types would compare their names.
    return storage && &typeid(*storage) == &typeid(Managed) ? static_cast<Managed*>(storage) : nullptr;
}

void add_key(const at::Tensor& tensor) {
    struct Keys : c10::TensorImpl {
        static auto member() { return &Keys::key_set_; }
    };
    auto& keys = tensor.unsafeGetTensorImpl()->*Keys::member();
    if (!keys.has(KEY)) keys = keys.add(KEY);
}

at::Tensor on_storage(c10::StorageImpl* storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                      int64_t offset) {
    auto keys = c10::DispatchKeySet(c10::computeDispatchKey(dtype.toScalarType(), at::kStrided, storage->device()));
    auto shared = c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(shared), keys, dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    if (ours(storage)) add_key(tensor);
    return tensor;
}

at::Tensor twin(const at::Tensor& like, c10::StorageImpl* storage, caffe2::TypeMeta dtype) {
    auto tensor = on_storage(storage, dtype, like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    if (like.unsafeGetTensorImpl()->is_wrapped_number()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
}

template <class F> void each_tensor(const c10::IValue& value, F&& f) {
    if (value.isTensor()) {
        f(value.toTensor());
    } else if (value.isList()) {
        for (auto& item : value.toListRef()) each_tensor(item, f);
    }
}

template <class F> c10::IValue map_tensors(const c10::IValue& value, F&& f) {
    if (value.isTensor()) return storage_of(value.toTensor()) ? c10::IValue(f(value.toTensor())) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), f));
    return list;
}

at::ArrayRef<c10::IValue> arguments(const Call* call) {
    return torch::jit::last(*call->stack, call->op.schema().arguments().size());
}

// Runs `f`; returns null, or the text of its exception, which is valid until this thread's next failure.
template <class F> const char* guarded(F&& f) noexcept {
    thread_local std::string message;
    try {
        f();
        return nullptr;
    } catch (const c10::Error& error) {
        message = error.what_without_backtrace();
    } catch (const std::exception& error) {
        message = error.what();
    }
    return message.c_str();
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    Call call{op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, KEY), stack, nullptr};
    flextensor_operator(&call, &op.schema());
    if (call.error) std::rethrow_exception(call.error);
}

} // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

extern "C" {

void ft_versions(uint64_t* built, uint64_t* loaded) noexcept {
    *built = TORCH_ABI_VERSION;
    *loaded = aoti_torch_abi_version();
}

void ft_describe(const at::Tensor* tensor, Description* out) noexcept {
    *out = {};
    auto* storage = storage_of(*tensor);
    if (!storage || tensor->layout() != at::kStrided || tensor->is_quantized() || tensor->is_meta()) return;
    auto* managed = ours(storage);
    *out = {storage, managed ? managed->tag : nullptr, tensor->unsafeGetTensorImpl(),
            storage->nbytes(), c10::raw::intrusive_ptr::use_count(storage),
            tensor->use_count(), tensor->itemsize(), tensor->storage_offset(), managed != nullptr};
}

void* ft_tag_of(const at::Tensor* tensor) noexcept {
    auto* managed = ours(storage_of(*tensor));
    return managed ? managed->tag : nullptr;
}

at::Tensor* ft_base(const at::Tensor* tensor) noexcept {
    return tensor->is_view() ? new at::Tensor(tensor->_base()) : nullptr;
}

c10::StorageImpl* ft_storage_new(size_t bytes, int cuda_index) noexcept {
    auto device = cuda_index < 0 ? c10::Device(at::kCPU) : c10::Device(at::kCUDA, cuda_index);
    return c10::make_intrusive<Managed>(bytes, device).release();
}

void ft_storage_retain(c10::StorageImpl* storage) noexcept { c10::raw::intrusive_ptr::incref(storage); }

void ft_storage_release(c10::StorageImpl* storage) noexcept { c10::raw::intrusive_ptr::decref(storage); }

void ft_storage_point_at(c10::StorageImpl* storage, void* address) noexcept {
    set_data(storage, c10::DataPtr(address, storage->device()), address != nullptr);
}

void ft_storage_tag(c10::StorageImpl* storage, void* tag) noexcept {
    ft_storage_point_at(storage, nullptr);
    ours(storage)->tag = tag;
}

void* ft_storage_take(c10::StorageImpl* storage, const at::Tensor* donor) noexcept {
    auto* from = storage_of(*donor);
    set_data(storage, std::move(from->_mutable_data_ptr_no_checks()), true);
    return std::exchange(ours(storage)->tag, nullptr);
}

at::Tensor* ft_storage_bytes(c10::StorageImpl* storage) noexcept {
    return new at::Tensor(on_storage(storage, caffe2::TypeMeta::Make<uint8_t>(), storage->nbytes(), 1, 0));
}

const char* ft_rebind(const at::Tensor* tensor, c10::StorageImpl* storage, const at::Tensor* kind) noexcept {
    return guarded([&] {
        c10::InferenceMode mode(tensor->is_inference());
        tensor->set_data(twin(*tensor, storage, kind->dtype()));
    });
}

void ft_set_deferring(bool on) noexcept { c10::impl::tls_set_dispatch_key_included(KEY, on); }

const char* ft_call_name(const Call* call, bool* changes_only_metadata) noexcept {
    *changes_only_metadata = call->op.hasTag(at::Tag::inplace_view);
    return call->op.schema().name().c_str();
}

const char* ft_call_parameter(const Call* call, size_t index, bool* aliased, bool* written) noexcept {
    auto& parameters = call->op.schema().arguments();
    if (index >= parameters.size()) return nullptr;
    auto* alias = parameters[index].alias_info();
    *aliased = alias != nullptr;
    *written = alias && alias->isWrite();
    return parameters[index].name().c_str();
}

bool ft_call_is_set(const Call* call, size_t index) noexcept {
    auto& value = arguments(call)[index];
    return value.isBool() ? value.toBool() : !value.isNone();
}

void ft_call_tensors(const Call* call, bool results, TensorCallback callback, void* context) noexcept {
    auto values = results ? torch::jit::last(*call->stack, call->op.schema().returns().size()) : arguments(call);
    for (size_t index = 0; index < values.size(); index++) {
        each_tensor(values[index], [&](const at::Tensor& tensor) {
            auto* storage = storage_of(tensor);
            auto* managed = ours(storage);
            if (storage) callback(context, index, &tensor, storage, managed ? managed->tag : nullptr);
        });
    }
}

bool ft_call_casts(const Call* call) noexcept {
    auto key = call->keys.has(c10::DispatchKey::AutocastCUDA) ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
    return call->keys.has(key) && call->op.hasKernelForDispatchKey(key);
}

const char* ft_call_move(Call* call, uint64_t mask, int cuda_index) noexcept {
    return guarded([&] {
        auto is_astray = [](const at::Tensor& tensor) { return tensor.defined() && tensor.is_cpu() && tensor.dim() > 0; };
        auto move = [&](const at::Tensor& tensor) { return is_astray(tensor) ? tensor.to(c10::Device(at::kCUDA, cuda_index)) : tensor; };
        for (size_t count = arguments(call).size(), index = 0; index < count && index < 64; index++) {
            auto& value = torch::jit::peek(*call->stack, index, count);
            bool any = false;
            if (mask >> index & 1) each_tensor(value, [&](const at::Tensor& tensor) { any |= is_astray(tensor); });
            if (any) value = map_tensors(value, move);
        }
    });
}

bool ft_call_run(Call* call, bool hook_inner_calls) noexcept {
    try {
        c10::impl::ExcludeDispatchKeyGuard guard(hook_inner_calls ? c10::DispatchKeySet() : c10::DispatchKeySet(KEY));
        call->op.redispatchBoxed(call->keys, call->stack);
        for (auto& result : torch::jit::last(*call->stack, call->op.schema().returns().size())) {
            each_tensor(result, [](const at::Tensor& tensor) { if (ours(storage_of(tensor))) add_key(tensor); });
        }
    } catch (...) {
        call->error = std::current_exception();
    }
    return !call->error;
}

void ft_call_skip(Call* call) noexcept {
    torch::jit::drop(*call->stack, arguments(call).size());
    call->stack->insert(call->stack->end(), call->op.schema().returns().size(), at::Tensor());
}

void ft_call_fail(Call* call, const char* text, size_t length) noexcept {
    call->error = std::make_exception_ptr(std::runtime_error(std::string(text, length)));
}

Recording* ft_call_record(Call* call, bool in_place) noexcept {
    auto recording = std::make_unique<Recording>(Recording{call->op, {}, {}});
    const char* failure = guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(KEY);
        at::NoGradGuard no_grad;
        auto given = arguments(call);
        torch::jit::Stack results;
        c10::Device device = at::kCPU;
        for (auto& value : given) {
            recording->arguments.push_back(map_tensors(value, [](auto& t) { return twin(t, storage_of(t), t.dtype()); }));
        }
        if (in_place) {
            TORCH_CHECK(call->op.schema().returns().size() == 1 && given[0].isTensor());
            results.push_back(given[0]);
        } else {
            for (auto& value : given) {
                if (value.isDevice()) device = value.toDevice();
                results.push_back(value.isDevice() ? c10::Device(at::kMeta) : map_tensors(value, [&](auto& t) {
                    if (!t.is_cpu()) device = t.device();
                    if (t.unsafeGetTensorImpl()->is_wrapped_number()) return t;
                    return at::empty_strided(t.sizes(), t.strides(), t.options().device(at::kMeta));
                }));
            }
            TORCH_CHECK(device.is_cpu() || (device.is_cuda() && device.has_index()));
            // Keeps the operands alive, so that a result that shares a storage with one shows a second owner.
            auto operands = results;
            call->op.callBoxed(results);
            for (auto& result : results) {
                TORCH_CHECK(result.isTensor());
                auto shape = std::move(result).toTensor();
                TORCH_CHECK(shape.is_meta() && shape.use_count() == 1 && shape.storage().use_count() == 1);
                auto storage = c10::make_intrusive<Managed>(shape.storage().nbytes(), device);
                recording->results.push_back(twin(shape, storage.get(), shape.dtype()));
                result = twin(shape, storage.get(), shape.dtype());
            }
        }
        torch::jit::drop(*call->stack, given.size());
        call->stack->insert(call->stack->end(), results.begin(), results.end());
    });
    return failure ? nullptr : recording.release();
}

const char* ft_recording_replay(Recording* recording) noexcept {
    return guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(KEY);
        at::NoGradGuard no_grad;
        auto stack = recording->arguments;
        recording->op.callBoxed(stack);
        for (size_t i = 0; i < recording->results.size(); i++) {
            auto& result = recording->results[i];
            auto bytes = at::empty(storage_of(result)->nbytes(), result.options().dtype(at::kByte));
            ft_storage_take(storage_of(result), &bytes);
            result.copy_(stack[i].toTensor());
        }
    });
}

void ft_recording_free(Recording* recording) noexcept { delete recording; }

// `at::parallel_for` is inline and would need OpenMP here. An iterator over a byte for each index reaches the same threads.
const char* ft_parallel(size_t count, void (*callback)(const void*, size_t, size_t), const void* context) noexcept {
    return guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(KEY);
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

} // extern "C"
