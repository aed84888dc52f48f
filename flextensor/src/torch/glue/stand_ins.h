// The ordinary tensors that take the place of managed ones during one call.
#pragma once

#include "glue.h"

#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>

#include <span>

namespace flextensor {

// It is described in ffi.rs.
struct Loan {
    c10::StorageImpl* storage;
    void* address;
    size_t start, end;
    bool is_written, was_reshaped;
    at::Tensor* grown;
    c10::StorageImpl* stand_in;
};

template <class F> void each_listed_tensor(const c10::IValue& list, F& f) {
    for (auto& item : list.toListRef()) if (item.isTensor()) f(item.toTensor());
}

template <class F> C10_ALWAYS_INLINE void each_tensor(const c10::IValue& value, F&& f) {
    if (value.isTensor()) f(value.toTensor()); else if (value.isList()) each_listed_tensor(value, f);
}

template <class F> c10::IValue map_tensors(const c10::IValue& value, F&& f) {
    if (value.isTensor()) return storage_of(value.toTensor()) ? c10::IValue(f(value.toTensor())) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), f));
    return list;
}

// Replaces the tensors in a value that are `wanted`. A list is shared with the caller, so it is copied first.
template <class P, class F> C10_ALWAYS_INLINE void replace_tensors(c10::IValue& value, P&& wanted, F&& f) {
    bool any = false;
    each_tensor(value, [&](const at::Tensor& tensor) { any |= wanted(tensor); });
    if (any) value = map_tensors(value, [&](const at::Tensor& tensor) { return wanted(tensor) ? f(tensor) : tensor; });
}

// All that a stand-in cannot change once it is made.
struct StandInType {
    c10::DispatchKeySet keys;
    caffe2::TypeMeta dtype;
    c10::Device device = at::kCPU;
    bool requires_grad = false, is_inference = false;

    bool operator==(const StandInType&) const = default;
};

class StandIns {
    using Type = StandInType;

    struct Pair {
        at::Tensor original, stand_in;
        Loan* loan;
        Type type;
    };

    // Making a tensor and its storage takes longer than all else that the hook does, so a thread keeps a few.
    struct Spares {
        std::array<std::pair<at::Tensor, Type>, 8> slots;
        ~Spares() { are_gone = true; }
    };
    static inline thread_local bool are_gone = false;
    static inline thread_local Spares spares;

    std::span<Loan> loans;
    c10::SmallVector<Pair, 4> pairs;
    // The stand-ins' storages that may have other owners when the kernel has run.
    std::vector<c10::Storage> watched;

    static auto* spare_for(size_t pair, const Type& type) {
        return are_gone || pair >= 4 ? nullptr : &spares.slots[2 * pair + type.requires_grad];
    }

    template <c10::StorageImpl* Loan::*SIDE> Loan* loan_with(const at::Tensor& tensor) const {
        auto* storage = storage_of(tensor);
        for (auto& loan : loans) if (loan.*SIDE == storage && storage) return &loan;
        return nullptr;
    }

    at::Tensor make(Loan& loan, const Type& type) {
        auto* spare = loan.stand_in || loan.is_written ? nullptr : spare_for(pairs.size(), type);
        if (spare && spare->first.defined() && spare->second == type) [[likely]] {
            loan.stand_in = storage_of(spare->first);
            loan.stand_in->_mutable_data_ptr_no_checks() = c10::DataPtr(loan.address, type.device);
            loan.stand_in->set_nbytes(loan.storage->nbytes());
            return std::move(spare->first);
        }
        bool may_grow = loan.is_written && loan.end - loan.start == loan.storage->nbytes();
        auto* allocator = may_grow ? c10::GetAllocator(type.device.type()) : nullptr;
        // A kernel that resizes its argument then fails, and does not write past the bytes that are there.
        size_t bytes = loan.is_written ? loan.end : loan.storage->nbytes();
        auto storage = loan.stand_in ? share(loan.stand_in)
                                     : c10::Storage({}, bytes, c10::DataPtr(loan.address, type.device), allocator, may_grow);
        loan.stand_in = storage.unsafeGetStorageImpl();
        if (loan.is_written) watch(storage);
        at::Tensor stand_in = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), type.keys.remove(HOOK).remove(ENTRY), type.dtype);
        // Some kernels choose their way by it.
        if (type.requires_grad) stand_in.set_requires_grad(true);
        return stand_in;
    }

    // Puts a stand-in where a managed tensor is.
    void swap_in(at::Tensor& tensor, Loan& loan) {
        auto known = loan.stand_in ? std::ranges::find_if(pairs, [&](auto& pair) { return pair.original.is_same(tensor); }) : pairs.end();
        if (known == pairs.end()) {
            Type type{tensor.key_set(), tensor.dtype(), loan.storage->device(), tensor.requires_grad(), c10::InferenceMode::is_enabled()};
            auto stand_in = make(loan, type);
            if (!has_layout_of(stand_in, tensor)) copy_layout(stand_in, tensor);
            known = &pairs.emplace_back(Pair{std::move(tensor), std::move(stand_in), &loan, type});
        }
        tensor = known->stand_in;
    }

    at::Tensor original_for(const at::Tensor& result) const {
        for (auto& pair : pairs) if (pair.stand_in.is_same(result)) return pair.original;
        return twin(result, loan_with<&Loan::stand_in>(result)->storage, result.dtype());
    }

    void watch(const c10::Storage& storage) {
        if (std::ranges::find(watched, storage.unsafeGetStorageImpl(), &c10::Storage::unsafeGetStorageImpl) == watched.end()) watched.push_back(storage);
    }

    static bool has_layout_of(const at::Tensor& a, const at::Tensor& b) {
        auto &own = a.unsafeGetTensorImpl()->sizes_and_strides(), &other = b.unsafeGetTensorImpl()->sizes_and_strides();
        bool is_same = own.size() == other.size() && a.storage_offset() == b.storage_offset();
        for (size_t dim = 0; is_same && dim < own.size(); dim++) is_same = own.size_at_unchecked(dim) == other.size_at_unchecked(dim) && own.stride_at_unchecked(dim) == other.stride_at_unchecked(dim);
        return is_same;
    }

    static void copy_layout(const at::Tensor& to, const at::Tensor& from) {
        to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
    }

    // Carries a new shape or storage over to the original.
    static void follow(const Pair& pair) {
        auto& loan = *pair.loan;
        bool has_moved = storage_of(pair.stand_in) != loan.stand_in;
        if (!has_moved && has_layout_of(pair.stand_in, pair.original)) return;
        loan.was_reshaped = true;
        if (has_moved) {
            pair.original.unsafeGetTensorImpl()->set_storage_keep_dtype(pair.stand_in.storage());
        } else if (!loan.grown && loan.stand_in->data() != loan.address) {
            loan.grown = new at::Tensor(pair.stand_in);
        }
        copy_layout(pair.original, pair.stand_in);
    }

  public:
    // Whether the storages point at the leased bytes already, as those of resident weights without a home do.
    static bool are_needless(std::span<Loan> loans) {
        return std::ranges::all_of(loans, [](auto& loan) { return !loan.is_written && loan.storage->_mutable_data_ptr_no_checks().get() == loan.address; });
    }

    StandIns(std::span<c10::IValue> arguments, std::span<Loan> loans) : loans(loans) {
        for (auto& value : arguments) {
            if (value.isTensor()) {
                if (auto* loan = loan_with<&Loan::storage>(value.toTensor())) swap_in(value.toTensor(), *loan);
            } else if (value.isList()) {
                auto is_lent = [&](const at::Tensor& tensor) { return loan_with<&Loan::storage>(tensor) != nullptr; };
                replace_tensors(value, is_lent, [&](at::Tensor tensor) { return swap_in(tensor, *loan_with<&Loan::storage>(tensor)), tensor; });
            }
        }
    }

    // Puts the originals back among the results, with what the kernel did to their stand-ins.
    void finish(std::span<c10::IValue> results) {
        auto is_stand_in = [&](const at::Tensor& tensor) { return loan_with<&Loan::stand_in>(tensor) != nullptr; };
        for (auto& value : results) replace_tensors(value, is_stand_in, [&](auto& tensor) { return original_for(tensor); });
        for (auto& pair : pairs) {
            auto& storage = pair.stand_in.unsafeGetTensorImpl()->unsafe_storage();
            if (pair.loan->is_written) {
                follow(pair);
            } else if (storage.unsafeGetStorageImpl() != pair.loan->stand_in) {
                continue;
            } else if (pair.stand_in.use_count() > 1 || pair.stand_in.weak_use_count() > 1 || storage.use_count() > 1) {
                // That includes autocast's cache, which goes by a tensor's address and holds a weak reference.
                watch(storage);
            } else if (auto* spare = spare_for(&pair - pairs.begin(), pair.type)) {
                *spare = {std::move(pair.stand_in), pair.type};
            }
        }
        if (watched.empty()) return;
        pairs.clear();
        // A stand-in that the kernel has kept would point at memory that is about to be used again, so it gets a copy.
        for (auto& storage : watched) {
            if (storage.use_count() == 1 || storage.data_ptr().get_context()) continue;
            auto& loan = *std::ranges::find(loans, storage.unsafeGetStorageImpl(), &Loan::stand_in);
            auto lent = at::empty(0, at::TensorOptions(at::kByte).device(storage.device())).set_(storage);
            auto bytes = at::empty(lent.sizes(), lent.options());
            bytes.slice(0, loan.start, loan.end).copy_(lent.slice(0, loan.start, loan.end));
            ft_storage_take(storage.unsafeGetStorageImpl(), &bytes);
        }
    }
};

} // namespace flextensor
