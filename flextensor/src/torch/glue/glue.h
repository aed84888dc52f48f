// What tch cannot reach in libtorch. The glue decides nothing; ffi.rs declares its functions and says what they do.
#pragma once

#include <ATen/core/Tensor.h>

extern "C" const char* flextensor_grow(c10::StorageImpl*);
extern "C" void flextensor_forget(void* header);

namespace flextensor {

// Sends an operator to the hook, below autograd and autocast.
constexpr auto HOOK = c10::DispatchKey::CustomRNGKeyId;
// Sends an operator to the entry hook, above them.
constexpr auto ENTRY = c10::DispatchKey::DeferredInit;

// Our class of storage. While it is managed it is its own allocator, which is how we learn that libtorch resizes it.
struct Managed final : c10::StorageImpl, c10::Allocator {
    // Belongs to Rust: `Header` in storage.rs.
    void* header[3] = {};

    Managed(size_t bytes, c10::Device device);
    ~Managed() override;

    c10::DataPtr allocate(size_t bytes) override;
    void copy_data(void* to, const void* from, size_t bytes) const override;
};

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
    return tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

inline Managed* ours(c10::StorageImpl* storage) {
    // The type has one address, since only this library knows it. Comparing the types would compare their names.
    return storage && &typeid(*storage) == &typeid(Managed) ? static_cast<Managed*>(storage) : nullptr;
}

inline c10::Storage share(c10::StorageImpl* storage) {
    return c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
}

// Gives a tensor the keys that its storage calls for.
void add_keys(const at::Tensor& tensor);

// A tensor with the layout of `like` on a storage, without its history.
at::Tensor twin(const at::Tensor& like, c10::StorageImpl* storage, caffe2::TypeMeta dtype);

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

} // namespace flextensor

extern "C" void ft_storage_take(c10::StorageImpl* storage, const at::Tensor* donor) noexcept;
