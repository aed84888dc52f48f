// Puts the hooks into libtorch's dispatcher, and runs or records the calls that they intercept.

#include "stand_ins.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

using namespace flextensor;
using Key = c10::DispatchKey;
using torch::jit::Stack;

namespace {

constexpr c10::DispatchKeySet BOTH{HOOK, ENTRY};

struct Call {
    c10::OperatorHandle op;
    // Those that come after the hook's own.
    c10::DispatchKeySet keys;
    Stack* stack;
    const c10::FunctionSchema& schema = op.schema();
    // If set, it runs in place of the next key's kernel.
    const c10::SafeKernelFunction* kernel = nullptr;
    std::exception_ptr error = nullptr;
};

// A call to be run later, and the placeholders that stand for its results.
struct Recording {
    c10::OperatorHandle op;
    Stack arguments;
    std::vector<at::Tensor> results;
};

// These are described in ffi.rs.
struct Operand {
    size_t index;
    const at::Tensor* tensor;
    c10::StorageImpl* storage;
    void* header;
    size_t start, end, storage_bytes, element_bytes;
    bool requires_grad, is_half_precision, is_borrowed;
};

struct Traits {
    const char* name;
    size_t results;
    bool changes_only_metadata, is_random;
};

struct Parameter {
    const char* name;
    bool is_aliased, is_written, is_out;
};

enum Which { ARGUMENTS, OUR_ARGUMENTS, RESULTS };

enum Outcome { SUCCEEDED, FAILED, OUT_OF_MEMORY };

} // namespace

extern "C" void flextensor_hook(Call*, const void* schema);
extern "C" void flextensor_entry_hook(Call*, const void* schema);
extern "C" bool flextensor_needs_hook(const c10::OperatorHandle*);
extern "C" void flextensor_replace(const at::Tensor* old, const at::Tensor* by);

namespace {

std::span<c10::IValue> arguments(const Call* call) { return std::span(*call->stack).last(call->schema.arguments().size()); }

std::span<c10::IValue> results(const Call* call) { return std::span(*call->stack).last(call->schema.returns().size()); }

void redispatch(Call* call, c10::DispatchKeySet hidden) {
    c10::impl::ExcludeDispatchKeyGuard guard(hidden);
    call->kernel ? call->kernel->callBoxed(call->op, call->keys, call->stack) : call->op.redispatchBoxed(call->keys, call->stack);
}

template <class F> Outcome attempt(Call* call, F&& f) noexcept {
    try {
        if (call->error) call->error = nullptr;
        f();
        return SUCCEEDED;
    } catch (const std::exception& error) {
        call->error = std::current_exception();
        bool is_full = dynamic_cast<const c10::OutOfMemoryError*>(&error) || strstr(error.what(), "DefaultCPUAllocator: can't allocate");
        return is_full ? OUT_OF_MEMORY : FAILED;
    } catch (...) {
        call->error = std::current_exception();
        return FAILED;
    }
}

void describe(c10::TensorImpl& tensor, Managed& storage, Operand& operand) {
    operand.header = storage.header;
    operand.storage_bytes = storage.nbytes();
    operand.requires_grad = tensor.autograd_meta() && tensor.autograd_meta()->requires_grad();
    operand.is_half_precision = tensor.dtype() == at::kBFloat16 || tensor.dtype() == at::kHalf;
    if (tensor.is_nested()) {
        operand.end = operand.element_bytes = operand.storage_bytes;
    } else if (!tensor.is_empty()) {
        auto& layout = tensor.sizes_and_strides();
        int64_t first = tensor.storage_offset(), last = first;
        for (size_t dim = 0; dim < layout.size(); dim++) last += (layout.size_at_unchecked(dim) - 1) * layout.stride_at_unchecked(dim);
        operand.start = first * tensor.dtype().itemsize();
        operand.end = (last + 1) * tensor.dtype().itemsize();
        operand.element_bytes = tensor.numel() * tensor.dtype().itemsize();
    }
}

template <Key KEY, void (*ANSWER)(Call*, const void*)> void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Call call{op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, KEY), stack};
    ANSWER(&call, &call.schema);
    if (call.error) std::rethrow_exception(call.error);
}

// The kernels of other layouts come before the hook's key, so they would get managed tensors as they are.
struct OtherLayout final : c10::OperatorKernel {
    c10::SafeKernelFunction kernel;

    explicit OtherLayout(c10::SafeKernelFunction kernel) : kernel(std::move(kernel)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        if (!keys.has(HOOK)) return kernel.callBoxed(op, keys, stack);
        Call call{op, keys.remove(HOOK), stack, op.schema(), &kernel};
        flextensor_hook(&call, &call.schema);
        if (call.error) std::rethrow_exception(call.error);
    }
};

// `set_` with a storage is how a tensor comes onto one of ours without passing any hook.
void set_storage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    auto arguments = std::span(*stack).last(op.schema().arguments().size());
    auto self = arguments[0].toTensor();
    auto old = self.unsafeGetTensorImpl()->unsafe_storage(), source = arguments[1].toStorage();
    // The kernel would compare the pointers of two storages, and ours may have none.
    bool moves_first = old && (ours(old.unsafeGetStorageImpl()) || ours(source.unsafeGetStorageImpl())) && old.device() == source.device();
    if (moves_first) self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(source));
    auto undo = c10::make_scope_exit([&] { if (moves_first) self.unsafeGetTensorImpl()->set_storage_keep_dtype(old); });
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect), stack);
    undo.release();
    add_keys(self);
}

// `set_data` is no operator, but asks this one first.
bool may_set_data(const at::Tensor& self, const at::Tensor& from) {
    if (ours(storage_of(self))) flextensor_replace(&self, &from);
    return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

void register_hook(const c10::OperatorHandle& op) {
    auto add = [&](Key key, c10::KernelFunction kernel) {
        auto handle = c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "flextensor");
        new c10::RegistrationHandleRAII(std::move(handle));
    };
    auto has = [&](std::initializer_list<Key> keys) { return std::ranges::any_of(keys, [&](Key key) { return op.hasKernelForDispatchKey(key); }); };
    bool needs_hook = flextensor_needs_hook(&op);
    for (Key key : {Key::SparseCPU, Key::SparseCUDA, Key::SparseCsrCPU, Key::SparseCsrCUDA, Key::MkldnnCPU, Key::NestedTensorCPU, Key::NestedTensorCUDA}) {
        if (needs_hook && has({key})) add(key, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<OtherLayout>(op.getComputedKernelForDispatchKey(key))));
    }
    // The key counts as a backend, so a composite kernel would win over its fallback. A purely implicit one is welcome
    // to: it calls other operators.
    if (!has({Key::CPU, Key::CUDA, Key::QuantizedCPU, Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional})) return;
    // BackendSelect's kernels compute keys without regard to those that fall through.
    bool is_hooked = needs_hook || has({Key::BackendSelect});
    add(HOOK, is_hooked ? c10::KernelFunction::makeFromBoxedFunction<&intercept<HOOK, flextensor_hook>>() : c10::KernelFunction::makeFallthrough());
}

} // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept<ENTRY, flextensor_entry_hook>>());
}

// This runs before `main`, since the dispatcher's tables may not change while other threads read them.
TORCH_LIBRARY_IMPL(_, CustomRNGKeyId, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept<HOOK, flextensor_hook>>());
    struct : c10::WarningHandler {
        void process(const c10::Warning&) override {}
    } ignores_overriding;
    c10::WarningUtils::WarningHandlerGuard guard(&ignores_overriding);
    for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
        if (auto op = c10::Dispatcher::singleton().findSchema(name)) register_hook(*op);
    }
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
    library.impl("set_.source_Storage", torch::CppFunction::makeFromBoxedFunction<&set_storage>());
    library.impl("set_.source_Storage_storage_offset", torch::CppFunction::makeFromBoxedFunction<&set_storage>());
    library.impl("_has_compatible_shallow_copy_type", may_set_data);
}

TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) { library.impl("_has_compatible_shallow_copy_type", may_set_data); }

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { library.impl("_has_compatible_shallow_copy_type", may_set_data); }

extern "C" {

void ft_hook_every_entry(bool on) noexcept { c10::impl::tls_set_dispatch_key_included(ENTRY, on); }

void ft_operator_traits(const c10::OperatorHandle* op, Traits* out) noexcept {
    *out = {op->schema().name().c_str(), op->schema().returns().size(), op->hasTag(at::Tag::inplace_view), op->hasTag(at::Tag::nondeterministic_seeded)};
}

bool ft_operator_parameter(const c10::OperatorHandle* op, size_t index, Parameter* out) noexcept {
    auto& parameters = op->schema().arguments();
    if (index >= parameters.size()) return false;
    auto* alias = parameters[index].alias_info();
    *out = {parameters[index].name().c_str(), alias != nullptr, alias && alias->isWrite(), parameters[index].is_out()};
    return true;
}

const c10::OperatorHandle* ft_call_operator(const Call* call) noexcept { return &call->op; }

bool ft_call_is_set(const Call* call, size_t index) noexcept {
    auto& value = arguments(call)[index];
    return value.isBool() ? value.toBool() : !value.isNone();
}

int64_t ft_call_number(const Call* call, size_t index) noexcept {
    auto& value = arguments(call)[index];
    return value.isList() ? value.toListRef().size() : value.isInt() ? value.toInt() : -1;
}

c10::StorageImpl* ft_call_borrowed_storage(const Call* call, size_t index) noexcept {
    if (index >= arguments(call).size() || !arguments(call)[index].isStorage()) return nullptr;
    auto* storage = arguments(call)[index].toStorage().unsafeGetStorageImpl();
    return storage->device().is_cpu() && !storage->resizable() ? storage : nullptr;
}

void ft_call_set_storage(Call* call, size_t index, c10::StorageImpl* storage) noexcept { arguments(call)[index] = share(storage); }

void ft_call_tensors(const Call* call, Which which, void (*callback)(void*, const Operand*), void* context) noexcept {
    auto values = which == RESULTS ? results(call) : arguments(call);
    for (size_t index = 0; index < values.size(); index++) {
        each_tensor(values[index], [&](const at::Tensor& tensor) {
            auto* storage = storage_of(tensor);
            auto* managed = ours(storage);
            if (!storage || (!managed && which == OUR_ARGUMENTS)) return;
            Operand operand{index, &tensor, storage, nullptr, 0, 0, 0, 0, false, false, !storage->resizable()};
            if (managed) describe(*tensor.unsafeGetTensorImpl(), *managed, operand);
            callback(context, &operand);
        });
    }
}

const char* ft_call_move(Call* call, uint64_t mask, int cuda_index) noexcept {
    return guarded([&] {
        auto is_astray = [](const at::Tensor& tensor) { return tensor.defined() && tensor.is_cpu() && tensor.dim() > 0; };
        auto move = [&](const at::Tensor& tensor) { return tensor.to(c10::Device(at::kCUDA, cuda_index)); };
        for (size_t index = 0; index < arguments(call).size() && index < 64; index++) {
            if (mask >> index & 1) replace_tensors(arguments(call)[index], is_astray, move);
        }
    });
}

Outcome ft_call_run(Call* call, bool hides_inner_entries, bool may_repeat) noexcept {
    size_t first = call->stack->size() - arguments(call).size();
    auto kept = may_repeat ? Stack(call->stack->begin() + first, call->stack->end()) : Stack();
    auto outcome = attempt(call, [&] {
        redispatch(call, hides_inner_entries ? c10::DispatchKeySet(ENTRY) : c10::DispatchKeySet());
        for (auto& result : results(call)) each_tensor(result, add_keys);
    });
    if (outcome == OUT_OF_MEMORY && may_repeat) {
        call->stack->resize(first);
        call->stack->insert(call->stack->end(), kept.begin(), kept.end());
    }
    return outcome;
}

Outcome ft_call_run_on_stand_ins(Call* call, Loan* loans, size_t count) noexcept {
    return attempt(call, [&] {
        if (StandIns::are_needless(std::span(loans, count))) {
            redispatch(call, BOTH);
            for (auto& result : results(call)) each_tensor(result, add_keys);
            return;
        }
        StandIns stand_ins(arguments(call), std::span(loans, count));
        redispatch(call, BOTH);
        stand_ins.finish(results(call));
    });
}

void ft_call_return(Call* call, const at::Tensor* result) noexcept {
    torch::jit::drop(*call->stack, arguments(call).size());
    call->stack->insert(call->stack->end(), call->schema.returns().size(), result ? *result : at::Tensor());
}

void ft_call_return_false(Call* call) noexcept {
    torch::jit::drop(*call->stack, arguments(call).size());
    call->stack->emplace_back(false);
}

void ft_call_fail(Call* call, const char* text, size_t length) noexcept {
    call->error = std::make_exception_ptr(std::runtime_error(std::string(text, length)));
}

Recording* ft_call_record(Call* call, bool in_place) noexcept {
    auto recording = std::make_unique<Recording>(Recording{call->op, {}, {}});
    const char* failure = guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset.add(ENTRY));
        at::NoGradGuard no_grad;
        auto given = arguments(call);
        Stack results;
        c10::Device device = at::kCPU;
        for (auto& value : given) {
            recording->arguments.push_back(map_tensors(value, [](auto& t) { return twin(t, storage_of(t), t.dtype()); }));
        }
        if (in_place) {
            TORCH_CHECK(call->schema.returns().size() == 1 && given[0].isTensor());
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

const char* ft_recording_replay(Recording* recording, const at::Tensor* target, const at::Generator* generator) noexcept {
    return guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset.add(ENTRY));
        at::NoGradGuard no_grad;
        auto stack = recording->arguments;
        if (target) stack.front() = *target;
        if (generator) stack.back() = *generator;
        recording->op.callBoxed(stack);
        for (size_t i = 0; i < recording->results.size(); i++) {
            auto &result = recording->results[i], &values = stack[i].toTensor();
            bool fits = values.storage().use_count() == 1 && values.storage().nbytes() == result.storage().nbytes() && values.dtype() == result.dtype() &&
                        values.device() == result.device() && values.strides() == result.strides() && values.is_conj() == result.is_conj() &&
                        values.is_neg() == result.is_neg() && values.storage_offset() == result.storage_offset();
            auto memory = fits ? values : at::empty(storage_of(result)->nbytes(), result.options().dtype(at::kByte));
            ft_storage_take(storage_of(result), &memory);
            if (!fits) result.copy_(values);
        }
    });
}

void ft_recording_free(Recording* recording) noexcept { delete recording; }

} // extern "C"
