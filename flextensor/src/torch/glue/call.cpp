// Puts the hooks into libtorch's dispatcher, and runs or records the calls that they intercept.

#include "glue.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <span>

using namespace flextensor;
using Key = c10::DispatchKey;
using torch::jit::Stack;

namespace {

struct Call {
    c10::OperatorHandle op;
    // Those that come after the hook's own.
    c10::DispatchKeySet keys;
    Stack* stack;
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
    size_t start, end, storage_bytes;
    bool requires_grad, is_half_precision;
};

struct Loan {
    c10::StorageImpl* storage;
    void* address;
    bool is_written, is_whole, was_reshaped;
    at::Tensor* grown;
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

enum Outcome { SUCCEEDED, FAILED, OUT_OF_MEMORY };

} // namespace

extern "C" void flextensor_hook(Call*, const void* schema);
extern "C" void flextensor_entry_hook(Call*, const void* schema);
extern "C" bool flextensor_touches_memory(const c10::OperatorHandle*);
extern "C" void flextensor_replace(const at::Tensor* old, const at::Tensor* by);

namespace {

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

// Replaces the tensors in a value that are `wanted`. A list is shared with the caller, so it is copied first.
template <class P, class F> void replace_tensors(c10::IValue& value, P&& wanted, F&& f) {
    bool any = false;
    each_tensor(value, [&](const at::Tensor& tensor) { any |= wanted(tensor); });
    if (any) value = map_tensors(value, [&](const at::Tensor& tensor) { return wanted(tensor) ? f(tensor) : tensor; });
}

std::span<c10::IValue> arguments(const Call* call) { return std::span(*call->stack).last(call->op.schema().arguments().size()); }

std::span<c10::IValue> results(const Call* call) { return std::span(*call->stack).last(call->op.schema().returns().size()); }

void redispatch(Call* call, c10::DispatchKeySet hidden) {
    c10::impl::ExcludeDispatchKeyGuard guard(hidden);
    call->kernel ? call->kernel->callBoxed(call->op, call->keys, call->stack) : call->op.redispatchBoxed(call->keys, call->stack);
}

template <class F> Outcome attempt(Call* call, F&& f) noexcept {
    try {
        call->error = nullptr;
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

// The ordinary tensors that take the place of managed ones during one call.
class StandIns {
    struct Pair {
        at::Tensor original, stand_in;
        size_t loan;
    };
    std::span<Loan> loans;
    c10::SmallVector<c10::Storage, 4> storages;
    c10::SmallVector<Pair, 4> pairs;

    size_t loan_of(const at::Tensor& original) const {
        return std::ranges::find(loans, storage_of(original), &Loan::storage) - loans.begin();
    }

    size_t loan_under(const at::Tensor& stand_in) const {
        return std::ranges::find(storages, storage_of(stand_in), &c10::Storage::unsafeGetStorageImpl) - storages.begin();
    }

    at::Tensor stand_in_for(const at::Tensor& original) {
        for (auto& pair : pairs) if (pair.original.is_same(original)) return pair.stand_in;
        size_t loan = loan_of(original);
        auto keys = original.key_set().remove(HOOK).remove(ENTRY);
        at::Tensor stand_in = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storages[loan]), keys, original.dtype());
        stand_in.unsafeGetTensorImpl()->set_sizes_and_strides(original.sizes(), original.strides(), original.storage_offset());
        if (original.requires_grad()) stand_in.set_requires_grad(true);
        pairs.push_back({original, stand_in, loan});
        return stand_in;
    }

    at::Tensor original_for(const at::Tensor& result) const {
        for (auto& pair : pairs) if (pair.stand_in.is_same(result)) return pair.original;
        return twin(result, loans[loan_under(result)].storage, result.dtype());
    }

  public:
    StandIns(Call* call, std::span<Loan> loans) : loans(loans) {
        for (auto& loan : loans) {
            auto device = loan.storage->device();
            bool may_grow = loan.is_written && loan.is_whole;
            auto* allocator = may_grow ? c10::GetAllocator(device.type()) : nullptr;
            storages.emplace_back(c10::Storage::use_byte_size_t(), loan.storage->nbytes(), c10::DataPtr(loan.address, device), allocator, may_grow);
        }
        auto is_lent = [&](const at::Tensor& tensor) { return loan_of(tensor) < loans.size(); };
        for (auto& value : arguments(call)) replace_tensors(value, is_lent, [&](auto& tensor) { return stand_in_for(tensor); });
    }

    // Carries what the kernel did to the stand-ins over to the originals.
    void finish(Call* call) {
        auto is_stand_in = [&](const at::Tensor& tensor) { return loan_under(tensor) < loans.size(); };
        for (auto& value : results(call)) replace_tensors(value, is_stand_in, [&](auto& tensor) { return original_for(tensor); });
        for (auto& [original, stand_in, at] : pairs) {
            auto& loan = loans[at];
            if (!loan.is_written) continue;
            bool has_moved = loan_under(stand_in) != at;
            if (!has_moved && stand_in.sizes() == original.sizes() && stand_in.strides() == original.strides()) continue;
            loan.was_reshaped = true;
            if (has_moved) {
                original.unsafeGetTensorImpl()->set_storage_keep_dtype(stand_in.storage());
            } else if (!loan.grown && storages[at].data() != loan.address) {
                loan.grown = new at::Tensor(stand_in);
            }
            original.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides(), stand_in.storage_offset());
        }
        pairs.clear();
        // A stand-in that the kernel has kept would point at memory that is about to be used again.
        for (size_t at = 0; at < loans.size(); at++) {
            if (storages[at].use_count() == 1 || loans[at].grown) continue;
            auto bytes = at::empty(0, at::TensorOptions(at::kByte).device(storages[at].device())).set_(storages[at]).clone();
            ft_storage_take(storages[at].unsafeGetStorageImpl(), &bytes);
        }
    }
};

template <Key KEY, void (*ANSWER)(Call*, const void*)> void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Call call{op, keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, KEY), stack};
    ANSWER(&call, &op.schema());
    if (call.error) std::rethrow_exception(call.error);
}

// The kernels of other layouts come before the hook's key, so they would get managed tensors as they are.
struct OtherLayout final : c10::OperatorKernel {
    c10::SafeKernelFunction kernel;

    explicit OtherLayout(c10::SafeKernelFunction kernel) : kernel(std::move(kernel)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        if (!keys.has(HOOK)) return kernel.callBoxed(op, keys, stack);
        Call call{op, keys.remove(HOOK), stack, &kernel};
        flextensor_hook(&call, &op.schema());
        if (call.error) std::rethrow_exception(call.error);
    }
};

// `set_` with a storage is how a tensor comes onto one of ours without passing any hook.
void set_storage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect), stack);
    add_keys(stack->back().toTensor());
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
    bool touches_memory = flextensor_touches_memory(&op);
    for (Key key : {Key::SparseCPU, Key::SparseCUDA, Key::SparseCsrCPU, Key::SparseCsrCUDA, Key::MkldnnCPU, Key::NestedTensorCPU, Key::NestedTensorCUDA}) {
        if (touches_memory && has({key})) add(key, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<OtherLayout>(op.getComputedKernelForDispatchKey(key))));
    }
    // The key counts as a backend, so a composite kernel would win over its fallback. A purely implicit one is welcome
    // to: it calls other operators.
    if (!has({Key::CPU, Key::CUDA, Key::QuantizedCPU, Key::CompositeExplicitAutograd, Key::CompositeExplicitAutogradNonFunctional})) return;
    // BackendSelect's kernels compute keys without regard to those that fall through.
    bool is_hooked = touches_memory || has({Key::BackendSelect});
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

void ft_call_tensors(const Call* call, bool of_results, void (*callback)(void*, const Operand*), void* context) noexcept {
    auto values = of_results ? results(call) : arguments(call);
    for (size_t index = 0; index < values.size(); index++) {
        each_tensor(values[index], [&](const at::Tensor& tensor) {
            Operand operand{index, &tensor, storage_of(tensor), nullptr, 0, 0, 0, false, false};
            if (auto* managed = ours(operand.storage)) {
                operand.header = managed->header;
                operand.storage_bytes = managed->nbytes();
                operand.requires_grad = tensor.requires_grad();
                operand.is_half_precision = tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
                if (tensor.is_nested()) {
                    operand.end = operand.storage_bytes;
                } else if (tensor.numel() > 0) {
                    int64_t last = tensor.storage_offset();
                    for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
                    operand.start = tensor.storage_offset() * tensor.itemsize();
                    operand.end = (last + 1) * tensor.itemsize();
                }
            }
            if (operand.storage) callback(context, &operand);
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
        StandIns stand_ins(call, std::span(loans, count));
        redispatch(call, c10::DispatchKeySet({HOOK, ENTRY}));
        stand_ins.finish(call);
    });
}

void ft_call_return(Call* call, const at::Tensor* result) noexcept {
    torch::jit::drop(*call->stack, arguments(call).size());
    call->stack->insert(call->stack->end(), call->op.schema().returns().size(), result ? *result : at::Tensor());
}

void ft_call_fail(Call* call, const char* text, size_t length) noexcept {
    call->error = std::make_exception_ptr(std::runtime_error(std::string(text, length)));
}

Recording* ft_call_record(Call* call, bool in_place) noexcept {
    auto recording = std::make_unique<Recording>(Recording{call->op, {}, {}});
    const char* failure = guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(ENTRY);
        at::NoGradGuard no_grad;
        auto given = arguments(call);
        Stack results;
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

const char* ft_recording_replay(Recording* recording, const at::Tensor* target, const at::Generator* generator) noexcept {
    return guarded([&] {
        c10::impl::ExcludeDispatchKeyGuard guard(ENTRY);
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
