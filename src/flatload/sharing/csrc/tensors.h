/* A second header for a tensor, over the same elements.
 *
 * torch can't make one without writing to the original's reference counts. So a blank tensor is given the original's
 * shape, by the layouts below. `tensor_layout` in _torch.py checks them against the installed torch, and finds the
 * offsets that vary. A storage that other tensors use too is passed by reference.
 */

typedef struct {
    void *data, *deleter, *context; /* Without a context, nothing is freed. */
    int64_t device, size;
} Elements;

typedef struct {
    void *methods;
    uint32_t holders, weak_holders;
    Elements elements;
    char size_is_symbolic, resizable;
} Storage;

typedef struct { void *methods; uint32_t holders; } VersionCounter;

typedef struct {
    void *methods;
    uint32_t holders, weak_holders;
    Storage *storage;
    void *autograd, *extras;
    VersionCounter *version;
} TensorImpl;

typedef struct { int64_t dimensions, sizes_and_strides[10], offset, count, dtype_and_flags, dispatch_keys; } Shape;

#define MOST_DIMENSIONS 5 /* With more, the sizes lie elsewhere. */
#define MOST_BLANKS 4096
#define HAS_PYTHON_OBJECT 0x80000000u

static struct {
    PyTypeObject *type;
    Py_ssize_t impl_offset, shape_offset, storage_object_offset;
    PyObject *plain, *borrowing; /* Two examples: one from torch's allocator, and one over an array. */
    PyObject *make_blanks, *has_mode, *requires_grad, *grad;
} torch;

static Objects blanks;

static TensorImpl *impl_of(PyObject *tensor) { return (TensorImpl *)FIELD(tensor, torch.impl_offset); }

static Shape *shape_of(PyObject *tensor) { return (Shape *)((char *)impl_of(tensor) + torch.shape_offset); }

/* Once a storage has had a Python object, it keeps that alive, and the object counts as a holder. */
static int has_one_user(Storage *storage) {
    if (!(storage->weak_holders & HAS_PYTHON_OBJECT) || !torch.storage_object_offset) return storage->holders == 1;
    return storage->holders == 2 && Py_REFCNT(FIELD(storage, torch.storage_object_offset)) == 1;
}

/* Whether a storage of the copy's own, over the same elements, would answer as this one does. */
static int can_stand_in_for(Storage *storage) {
    void *deleter = storage->elements.deleter;
    return has_one_user(storage) && (deleter == impl_of(torch.plain)->storage->elements.deleter ||
                                     deleter == impl_of(torch.borrowing)->storage->elements.deleter);
}

/* Drops `answer`. */
static int is_answer(PyObject *answer, PyObject *expected) {
    if (!answer) PyErr_Clear();
    Py_XDECREF(answer);
    return answer == expected;
}

/* A view has state for autograd, even if nothing needs a gradient. With no mode on, these getters only read. */
static int is_outside_autograd(PyObject *tensor) {
    descrgetfunc get = Py_TYPE(torch.grad)->tp_descr_get;
    return is_answer(PyObject_CallNoArgs(torch.has_mode), Py_False) &&
           is_answer(get(torch.requires_grad, tensor, NULL), Py_False) &&
           is_answer(get(torch.grad, tensor, NULL), Py_None);
}

/* A dense tensor on the CPU, which only its Python object holds. */
static int is_plain_tensor(PyObject *tensor) {
    TensorImpl *impl = impl_of(tensor);
    if (!impl || impl->methods != impl_of(torch.plain)->methods || impl->holders != 1 || impl->extras) return 0;
    Shape *shape = shape_of(tensor);
    return impl->storage && shape->dimensions <= MOST_DIMENSIONS &&
           shape->dispatch_keys == shape_of(torch.plain)->dispatch_keys;
}

/* This runs Python code, and lets other threads run. */
static int add_blanks(Py_ssize_t count) {
    PyObject *made = PyObject_CallFunction(torch.make_blanks, "n", count);
    for (Py_ssize_t i = 0; made && i < PyList_GET_SIZE(made); i++) {
        PyObject *blank = PyList_GET_ITEM(made, i);
        if (Py_IS_TYPE(blank, torch.type) && is_plain_tensor(blank) && !impl_of(blank)->storage->elements.context)
            PUSH(blanks, Py_NewRef(blank));
    }
    Py_XDECREF(made);
    return made ? 0 : -1;
}

/* `*own` gets the storage that the blank came with. */
static PyObject *clone_tensor(PyObject *original, void **own) {
    if (!blanks.count) return NULL;
    PyObject *copy = blanks.items[--blanks.count];
    Storage *real = impl_of(original)->storage, *storage = *own = impl_of(copy)->storage;
    *shape_of(copy) = *shape_of(original);
    storage->weak_holders++; /* `set_` would free it, and another storage could get its address. */
    if (can_stand_in_for(real)) {
        storage->elements.data = real->elements.data, storage->elements.size = real->elements.size;
        storage->resizable = real->resizable;
    } else {
        __atomic_add_fetch(&real->holders, 1, __ATOMIC_RELAXED);
        impl_of(copy)->storage = real;
    }
    return copy;
}

static void list_tensor_state(PyObject *tensor, Objects *out) {
    TensorImpl *impl = impl_of(tensor);
    PUSH(*out, (void *)impl->storage);
    if (impl->storage) PUSH(*out, impl->storage->elements.data), PUSH(*out, (void *)impl->storage->elements.size);
    for (size_t offset = 0; offset < sizeof(Shape); offset += sizeof(void *)) {
        PyObject *word;
        memcpy(&word, (char *)shape_of(tensor) + offset, sizeof word);
        PUSH(*out, word);
    }
}

/* Whether no view or graph uses the copy, and its original can be made to answer as it does. */
static int can_return_tensor(PyObject *copy, PyObject *original, Storage *own) {
    if (!is_plain_tensor(copy) || impl_of(copy)->autograd) return 0;
    Storage *storage = impl_of(copy)->storage;
    return storage == impl_of(original)->storage || (storage == own && has_one_user(own));
}

static void write_tensor_back(PyObject *copy, PyObject *original) {
    Storage *storage = impl_of(copy)->storage, *real = impl_of(original)->storage;
    *shape_of(original) = *shape_of(copy);
    if (storage != real && storage->elements.context) { /* It has elements of its own now, as after `resize_`. */
        Elements old = real->elements;
        real->elements = storage->elements, real->resizable = storage->resizable;
        storage->elements = old;
    }
}

static void end_tensor_loan(PyObject *copy, Storage *own) {
    TensorImpl *impl = impl_of(copy);
    own->weak_holders--;
    /* The original holds it too. */
    if (impl->storage != own) __atomic_sub_fetch(&impl->storage->holders, 1, __ATOMIC_RELEASE);
    impl->storage = own;
}

/* Takes over the reference. The copy serves as a blank again if nothing has left a trace on it. */
static void recycle_tensor(PyObject *copy) {
    TensorImpl *impl = impl_of(copy);
    int is_blank = impl->storage->holders == 1 && !impl->storage->elements.context && impl->version->holders == 1;
    if (is_blank && Py_REFCNT(copy) == 1 && !dict_of(copy) && blanks.count < MOST_BLANKS) PUSH(blanks, copy);
    else Py_DECREF(copy);
}
