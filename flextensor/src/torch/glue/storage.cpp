// Storages of our own class, and the tensors on them.

#include "glue.h"

using namespace flextensor;

namespace {

struct Description {
    c10::StorageImpl* storage;
    void* header;
    const void* identity;
    size_t storage_bytes, owners, item_bytes;
    int64_t offset;
};

// libtorch 2.11 can neither tell whether a storage is readable nor make it so again. An explicit instantiation may name
// private members.
using ExtraMeta = std::unique_ptr<c10::StorageExtraMeta>;
bool c10::StorageImpl::*unreadable_flag();
ExtraMeta c10::StorageImpl::*extra_meta();
template <bool c10::StorageImpl::*Flag, ExtraMeta c10::StorageImpl::*Meta> struct Expose {
    friend bool c10::StorageImpl::*unreadable_flag() { return Flag; }
    friend ExtraMeta c10::StorageImpl::*extra_meta() { return Meta; }
};
template struct Expose<&c10::StorageImpl::throw_on_immutable_data_ptr_, &c10::StorageImpl::extra_meta_>;

// All unreadable storages share it, since it is larger than one of them.
c10::StorageExtraMeta* unreadable_message() {
    static auto* meta = [] {
        auto* meta = new c10::StorageExtraMeta;
        meta->custom_data_ptr_error_msg_ = "flextensor: this tensor has no bytes in host memory to point at, as its values "
                                           "are converted, on a GPU, or not computed yet; read `tensor.copy()` instead";
        return meta;
    }();
    return meta;
}

void set_readable(c10::StorageImpl* storage, bool is_readable) {
    if (storage->*unreadable_flag() != is_readable) return;
    if (is_readable) (void)(storage->*extra_meta()).release(); else (storage->*extra_meta()).reset(unreadable_message());
    storage->*unreadable_flag() = !is_readable;
    // This refreshes a cached copy of the flag.
    storage->set_data_ptr_noswap(c10::DataPtr(std::move(storage->_mutable_data_ptr_no_checks())));
}

// Another thread may be reading the pointer, so it is never null while reads are allowed.
void set_data(c10::StorageImpl* storage, c10::DataPtr data) {
    storage->set_data_ptr_noswap(std::move(data));
    set_readable(storage, true);
}

c10::Allocator* plain_allocator(const c10::StorageImpl* storage) { return c10::GetAllocator(storage->device_type()); }

at::Tensor on_storage(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
    auto keys = c10::DispatchKeySet(c10::computeDispatchKey(dtype.toScalarType(), at::kStrided, storage.device()));
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    add_keys(tensor);
    return tensor;
}

void add_key(const at::Tensor& tensor, c10::DispatchKey key) {
    struct Keys : c10::TensorImpl {
        static auto member() { return &Keys::key_set_; }
    };
    auto& keys = tensor.unsafeGetTensorImpl()->*Keys::member();
    if (!keys.has(key)) keys = keys.add(key);
}

} // namespace

Managed::Managed(size_t bytes, c10::Device device)
    : StorageImpl(use_byte_size_t(), static_cast<int64_t>(bytes), c10::DataPtr(nullptr, device), c10::GetAllocator(device.type()), true) {
    set_readable(this, bytes == 0);
}

Managed::~Managed() {
    flextensor_forget(header);
    set_readable(this, true);
}

c10::DataPtr Managed::allocate(size_t bytes) {
    const char* failure = flextensor_grow(this);
    TORCH_CHECK(!failure, failure);
    return plain_allocator(this)->allocate(bytes);
}

void Managed::copy_data(void* to, const void* from, size_t bytes) const { plain_allocator(this)->copy_data(to, from, bytes); }

void flextensor::add_keys(const at::Tensor& tensor) {
    auto* storage = ours(storage_of(tensor));
    if (!storage) return;
    add_key(tensor, HOOK);
    bool is_managed = storage->allocator() == storage;
    if (tensor.is_cuda() || (is_managed && storage->*unreadable_flag())) add_key(tensor, ENTRY);
}

at::Tensor flextensor::twin(const at::Tensor& like, c10::StorageImpl* storage, caffe2::TypeMeta dtype) {
    auto tensor = on_storage(share(storage), dtype, like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    if (like.unsafeGetTensorImpl()->is_wrapped_number()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
}

extern "C" {

void ft_describe(const at::Tensor* tensor, Description* out) noexcept {
    *out = {};
    auto* storage = storage_of(*tensor);
    if (!storage || tensor->layout() != at::kStrided || tensor->is_quantized() || tensor->is_meta() || tensor->is_nested()) return;
    *out = {storage, ours(storage) ? ours(storage)->header : nullptr, tensor->unsafeGetTensorImpl(),
            storage->nbytes(), tensor->use_count(), tensor->itemsize(), tensor->storage_offset()};
}

void* ft_header_of(const at::Tensor* tensor) noexcept {
    auto* managed = ours(storage_of(*tensor));
    return managed ? managed->header : nullptr;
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

size_t ft_storage_owners(c10::StorageImpl* storage) noexcept { return c10::raw::intrusive_ptr::use_count(storage); }

bool ft_storage_is_readable(c10::StorageImpl* storage) noexcept { return !(storage->*unreadable_flag()); }

void* ft_storage_header(c10::StorageImpl* storage) noexcept { return ours(storage) ? ours(storage)->header : nullptr; }

void ft_storage_point_at(c10::StorageImpl* storage, void* address) noexcept {
    address ? set_data(storage, c10::DataPtr(address, storage->device())) : set_readable(storage, false);
}

void ft_storage_vacate(c10::StorageImpl* storage, bool is_managed) noexcept {
    set_readable(storage, false);
    storage->set_data_ptr_noswap(c10::DataPtr(nullptr, storage->device()));
    storage->set_allocator(is_managed ? ours(storage) : plain_allocator(storage));
}

void ft_storage_take(c10::StorageImpl* storage, const at::Tensor* donor) noexcept {
    auto* from = storage_of(*donor);
    storage->set_allocator(plain_allocator(storage));
    storage->set_nbytes(from->nbytes());
    set_data(storage, std::move(from->_mutable_data_ptr_no_checks()));
}

at::Tensor* ft_storage_bytes(c10::StorageImpl* storage) noexcept {
    return new at::Tensor(on_storage(share(storage), caffe2::TypeMeta::Make<uint8_t>(), storage->nbytes(), 1, 0));
}

const char* ft_rebind(const at::Tensor* tensor, c10::StorageImpl* storage, const at::Tensor* kind) noexcept {
    return guarded([&] {
        if (tensor->device() == storage->device() && tensor->dtype() == kind->dtype()) {
            if (storage_of(*tensor) != storage) tensor->unsafeGetTensorImpl()->set_storage_keep_dtype(share(storage));
            return add_keys(*tensor);
        }
        c10::InferenceMode mode(tensor->is_inference());
        tensor->set_data(twin(*tensor, storage, kind->dtype()));
    });
}

} // extern "C"
