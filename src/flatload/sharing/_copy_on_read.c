/* Copy on read: a forked worker reads a record without writing a reference count, and so copies no page.
 *
 * Indexing a container first puts a private copy of the record in the record's slot. The copy is made through
 * borrowed references. The rules that keep this exact:
 *
 * - Only an object whose reference count is 1 is copied, so nothing can see that there are two. Any other part of a
 *   record is passed by reference.
 * - The real container stays the truth. Code that iterates over it or reads its storage finds the copy.
 * - A Loan takes over the slot's reference to the original, and holds one reference to each part of the copy. It
 *   ends, and the original goes back, only when no part has changed and nothing else refers to any.
 * - id() and the default hash() of a copy answer as for its original.
 *
 * The GIL guards all state here. Nothing that copies may run Python code; ending a loan may, and sets `settling`.
 */
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "This reads the layouts of dicts and instances, which it knows for Python 3.11 to 3.14 with the GIL."
#endif
#include <internal/pycore_dict.h>
#include <internal/pycore_object.h>
#include <structmember.h>
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#define DEEPEST 32
#define MOST_PARTS 8192       /* Of one record. The rest is passed by reference. */
#define LONGEST_ATOM 4096     /* Passing a longer string by reference copies only the page that its header is in. */
#define MOST_UNSETTLED 65536  /* Parts. A scan inside one batch must not copy the whole container at once. */

typedef struct { void **items; Py_ssize_t count, room; } Vector;

typedef struct {
    PyObject *container; /* Borrowed: a container that lends is never freed. */
    Py_ssize_t slot, parts, words;
    /* Each part's copy (NULL once released) and original, holders first. Then the words of the copies' signature. */
    void *data[];
} Loan;
#define COPY(loan, i) ((PyObject *)(loan)->data[2 * (i)])
#define ORIGINAL(loan, i) ((PyObject *)(loan)->data[2 * (i) + 1])

static Vector pairs, signature; /* Scratch space for one record. */
static Vector loans;
static Py_ssize_t old_loans;    /* How many of `loans`, from the first, have outlived a settling. */
static Py_ssize_t recheck_at;   /* Those are looked at again once there are this many. */
static Py_ssize_t indexed;      /* How many of `loans` are in `originals`. */
static Py_ssize_t unsettled;
static Py_ssize_t most_loans;   /* One for each slot. A dropped record that is a cycle keeps its loan for good. */
static int settling;
static PyObject *originals;     /* The address of each copy's original, by the copy's. Filled only when asked. */
static PyObject *no_arguments, *borrowed_memory;
static PyTypeObject *python_class, *namespace_type;
static PyMethodDef real_id, our_id;

static int push(Vector *vector, const void *item) {
    if (vector->count == vector->room) {
        void **items = PyMem_RawRealloc(vector->items, (2 * vector->room + 64) * sizeof(void *));
        if (!items) return -1;
        vector->items = items, vector->room = 2 * vector->room + 64;
    }
    vector->items[vector->count++] = (void *)item;
    return 0;
}

/* ---- Which objects can be copied ---- */

static int is_python_class(PyTypeObject *type) { return type->tp_dealloc == python_class->tp_dealloc; }

static int lies_in(Py_ssize_t offset, PyTypeObject *type) {
    return type->tp_base->tp_basicsize <= offset && offset < type->tp_basicsize;
}

/* The builtin type whose layout this one extends with nothing but slots and a dict, or NULL. */
static PyTypeObject *builtin_base(PyTypeObject *type) {
    if (type->tp_finalize || type->tp_del) return NULL;
    for (; is_python_class(type); type = type->tp_base) {
        Py_ssize_t fields = Py_SIZE(type) + lies_in(type->tp_weaklistoffset, type) + lies_in(type->tp_dictoffset, type);
        /* Before Python 3.12, a tuple's dict lies after its items. */
        fields += !(type->tp_flags & Py_TPFLAGS_MANAGED_DICT) && type->tp_dictoffset < 0 && !type->tp_base->tp_dictoffset;
        if (type->tp_basicsize - type->tp_base->tp_basicsize != fields * (Py_ssize_t)sizeof(PyObject *)) return NULL;
        for (Py_ssize_t i = 0; i < Py_SIZE(type); i++)
            if (type->tp_members[i].type != T_OBJECT_EX) return NULL;
    }
    int known = type == &PyDict_Type || type == &PyList_Type || type == &PyTuple_Type;
    return known || type == &PyBaseObject_Type || type == namespace_type ? type : NULL;
}

static int is_numpy_number(PyTypeObject *type) {
    return !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) && PyType_IsSubtype(type, &PyNumberArrType_Type);
}

static int is_atom(PyTypeObject *type) {
    return type == &PyFloat_Type || type == &PyUnicode_Type || type == &PyLong_Type || type == &PyBytes_Type;
}

static int is_copyable(PyTypeObject *type) {
    return is_atom(type) || builtin_base(type) || type == &PyArray_Type || is_numpy_number(type);
}

static int is_plain_array(PyArrayObject *array) {
    int known = PyArray_TYPE(array) < NPY_NTYPES_LEGACY && !PyDataType_REFCHK(PyArray_DESCR(array));
    return known && !(PyArray_FLAGS(array) & NPY_ARRAY_WRITEBACKIFCOPY);
}

static int is_short(PyObject *atom) {
    if (PyUnicode_CheckExact(atom)) return PyUnicode_GET_LENGTH(atom) * PyUnicode_KIND(atom) <= LONGEST_ATOM;
    return !PyBytes_CheckExact(atom) || PyBytes_GET_SIZE(atom) <= LONGEST_ATOM;
}

static int is_weakly_held(PyObject *object) {
    Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
    return offset && *(PyObject **)((char *)object + offset);
}

static int has_dict(PyTypeObject *type) { return type->tp_dictoffset || type->tp_flags & Py_TPFLAGS_MANAGED_DICT; }

#define FOR_EACH_SLOT(object, offset)                                                          \
    for (PyTypeObject *owner = Py_TYPE(object); is_python_class(owner); owner = owner->tp_base) \
        for (Py_ssize_t i = 0, offset; i < Py_SIZE(owner) && (offset = owner->tp_members[i].offset); i++)
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))

/* An instance keeps its attributes in a dict or in an array of values. Asking for `__dict__` would write to it. */
typedef struct { PyObject *dict; PyDictValues *values; } Attributes;

static Attributes attributes_of(PyObject *object) {
    unsigned long flags = Py_TYPE(object)->tp_flags;
    if (!(flags & Py_TPFLAGS_MANAGED_DICT))
        return (Attributes){Py_TYPE(object)->tp_dictoffset ? *_PyObject_GetDictPtr(object) : NULL, NULL};
#if PY_VERSION_HEX < 0x030C0000
    return (Attributes){*_PyObject_ManagedDictPointer(object), *_PyObject_ValuesPointer(object)};
#elif PY_VERSION_HEX < 0x030D0000
    PyDictOrValues either = *_PyObject_DictOrValuesPointer(object);
    if (_PyDictOrValues_IsValues(either)) return (Attributes){NULL, _PyDictOrValues_GetValues(either)};
    return (Attributes){_PyDictOrValues_GetDict(either), NULL};
#else
    PyObject *dict = (PyObject *)_PyObject_GetManagedDict(object);
    int inline_values = !dict && flags & Py_TPFLAGS_INLINE_VALUES && _PyObject_InlineValues(object)->valid;
    return (Attributes){dict, inline_values ? _PyObject_InlineValues(object) : NULL};
#endif
}

/* Where the value that was set `position`th lies, or -1 past the last. */
static int place_of_value(PyDictValues *values, int position) {
#if PY_VERSION_HEX < 0x030D0000
    return position < ((uint8_t *)values)[-2] ? ((uint8_t *)values)[-3 - position] : -1;
#else
    return position < values->size ? get_insertion_order_array(values)[position] : -1;
#endif
}

/* Whether a dict's items can be put in another without calling a `__hash__` of the user's. */
static int has_plain_keys(PyObject *dict) {
    PyObject *key;
    if (DK_IS_UNICODE(((PyDictObject *)dict)->ma_keys)) return 1;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, NULL);)
        if (!is_atom(Py_TYPE(key)) || PyFloat_CheckExact(key)) return 0; /* A NaN's hash is its address. */
    return 1;
}

/* ---- Copying. Each function returns a new reference, or NULL or -1 if the record can't be copied. ---- */

static PyObject *copy_part(PyObject *original, int depth);

static PyObject *copy_atom(PyObject *original) {
    if (PyFloat_CheckExact(original)) return PyFloat_FromDouble(PyFloat_AS_DOUBLE(original));
    if (PyLong_CheckExact(original)) {
        int overflow;
        long long value = PyLong_AsLongLongAndOverflow(original, &overflow);
        return overflow || (-5 <= value && value <= 256) ? Py_NewRef(original) : PyLong_FromLongLong(value);
    }
    if (PyBytes_CheckExact(original)) {
        Py_ssize_t size = PyBytes_GET_SIZE(original);
        if (size < 2 || !is_short(original)) return Py_NewRef(original);
        return PyBytes_FromStringAndSize(PyBytes_AS_STRING(original), size);
    }
    if (!PyUnicode_IS_COMPACT(original) || PyUnicode_CHECK_INTERNED(original)) return Py_NewRef(original);
    Py_ssize_t length = PyUnicode_GET_LENGTH(original), size = length * PyUnicode_KIND(original);
    if (!size || !is_short(original)) return Py_NewRef(original);
    PyObject *copy = PyUnicode_New(length, PyUnicode_MAX_CHAR_VALUE(original));
    if (copy) memcpy(PyUnicode_DATA(copy), PyUnicode_DATA(original), size);
    return copy;
}

static void *refuse_resize(void *context, void *memory, size_t size) { return NULL; }
static void leave_allocated(void *context, void *memory, size_t size) {}
static PyDataMem_Handler borrowing = {"flatload", 1, {.realloc = refuse_resize, .free = leave_allocated}};

/* A second header over the same elements, so that writes to those need no care. If the original owns them, this says
 * that it does too, but through an allocator that never frees. */
static PyObject *copy_array(PyArrayObject *original) {
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(original));
    PyObject *copy = PyArray_NewFromDescr(&PyArray_Type, dtype, PyArray_NDIM(original), PyArray_DIMS(original),
                                          PyArray_STRIDES(original), PyArray_DATA(original), 0, NULL);
    if (copy) {
        ((PyArrayObject_fields *)copy)->flags = PyArray_FLAGS(original);
        ((PyArrayObject_fields *)copy)->base = Py_XNewRef(PyArray_BASE(original));
        if (PyArray_FLAGS(original) & NPY_ARRAY_OWNDATA) ((PyArrayObject_fields *)copy)->mem_handler = Py_NewRef(borrowed_memory);
    }
    return copy;
}

/* The names of attributes are `shared`: all instances use them through the one reference that their class holds. */
static int copy_item(PyObject *dict, PyObject *key, int shared, PyObject *value, int depth) {
    PyObject *own_key = shared ? Py_NewRef(key) : copy_part(key, depth);
    PyObject *own_value = own_key ? copy_part(value, depth) : NULL;
    int result = own_value ? PyDict_SetItem(dict, own_key, own_value) : -1;
    Py_XDECREF(own_key);
    Py_XDECREF(own_value);
    return result;
}

static int copy_items(PyObject *dict, PyObject *original, int depth) {
    PyObject *key, *value;
    int shares_keys = ((PyDictObject *)original)->ma_values != NULL;
    for (Py_ssize_t position = 0; PyDict_Next(original, &position, &key, &value);)
        if (copy_item(dict, key, shares_keys, value, depth) < 0) return -1;
    return 0;
}

static int copy_attributes(PyObject *copy, PyObject *original, int depth) {
    FOR_EACH_SLOT(original, offset)
        if (SLOT(original, offset) && !(SLOT(copy, offset) = copy_part(SLOT(original, offset), depth))) return -1;
    if (!has_dict(Py_TYPE(original))) return 0;
    Attributes held = attributes_of(original);
    PyObject *dict = PyObject_GenericGetDict(copy, NULL);
    if (!dict) return -1;
    /* If the original has no dict yet, id() gives an address inside it, which no other object has. */
    if (push(&pairs, dict) < 0 || push(&pairs, held.dict ? (void *)held.dict : (char *)original + 8) < 0) {
        pairs.count &= ~1;
        Py_DECREF(dict);
        return -1;
    }
    if (held.dict) return copy_items(dict, held.dict, depth);
    for (int position = 0, place; held.values && (place = place_of_value(held.values, position)) >= 0; position++) {
        PyObject *name = DK_UNICODE_ENTRIES(((PyHeapTypeObject *)Py_TYPE(original))->ht_cached_keys)[place].me_key;
        if (copy_item(dict, name, 1, held.values->values[place], depth) < 0) return -1;
    }
    return 0;
}

static PyObject *copy_object(PyObject *original, PyTypeObject *base, int depth) {
    PyTypeObject *type = Py_TYPE(original);
    PyObject *copy;
    int failed = 0;
    if (base == &PyTuple_Type) {
        if (!(copy = PyTuple_New(Py_SIZE(original)))) return NULL;
        for (Py_ssize_t i = 0; i < Py_SIZE(original) && !failed; i++) {
            PyTuple_SET_ITEM(copy, i, copy_part(PyTuple_GET_ITEM(original, i), depth));
            failed = !PyTuple_GET_ITEM(copy, i);
        }
        if (!failed && type != base) {
            PyObject *arguments = PyTuple_Pack(1, copy);
            Py_SETREF(copy, arguments ? base->tp_new(type, arguments, NULL) : NULL);
            Py_XDECREF(arguments);
        }
    } else {
        copy = base == &PyBaseObject_Type ? type->tp_alloc(type, 0) : base->tp_new(type, no_arguments, NULL);
    }
    if (!copy) return NULL;
    if (base == &PyDict_Type) failed = copy_items(copy, original, depth) < 0;
    for (Py_ssize_t i = 0; base == &PyList_Type && i < Py_SIZE(original) && !failed; i++) {
        PyObject *item = copy_part(PyList_GET_ITEM(original, i), depth);
        failed = !item || PyList_Append(copy, item) < 0;
        Py_XDECREF(item);
    }
    if (failed || copy_attributes(copy, original, depth) < 0) Py_CLEAR(copy);
    return copy;
}

static int is_worth_copying(PyObject *original, PyTypeObject *base) {
    Py_ssize_t room = MOST_PARTS - pairs.count / 2;
    PyObject *dict = attributes_of(original).dict;
    if (dict && !(Py_REFCNT(dict) == 1 && PyDict_CheckExact(dict) && has_plain_keys(dict))) return 0;
    if (base == &PyDict_Type) return PyDict_GET_SIZE(original) <= room && has_plain_keys(original);
    if (base == &PyTuple_Type && !Py_SIZE(original)) return 0;
    return (base != &PyList_Type && base != &PyTuple_Type) || Py_SIZE(original) <= room;
}

/* A copy if the rules allow one, and otherwise the object itself. */
static PyObject *copy_part(PyObject *original, int depth) {
    if (Py_REFCNT(original) != 1) return Py_NewRef(original);
    /* The program can see such an object die when it is taken out of its record, and the original would keep it alive. */
    if (Py_TYPE(original)->tp_finalize || is_weakly_held(original)) return NULL;
    if (depth >= DEEPEST || pairs.count >= 2 * MOST_PARTS) return Py_NewRef(original);
    Py_ssize_t place = pairs.count;
    if (push(&pairs, NULL) < 0 || push(&pairs, original) < 0) return pairs.count = place, NULL;
    PyTypeObject *type = Py_TYPE(original), *base;
    PyObject *copy;
    if (is_atom(type)) {
        copy = copy_atom(original);
    } else if ((base = builtin_base(type)) && is_worth_copying(original, base)) {
        copy = copy_object(original, base, depth + 1);
    } else if (type == &PyArray_Type && is_plain_array((PyArrayObject *)original)) {
        copy = copy_array((PyArrayObject *)original);
    } else if (is_numpy_number(type)) {
        if ((copy = type->tp_alloc(type, 0))) memcpy(copy + 1, original + 1, type->tp_basicsize - sizeof(PyObject));
    } else {
        copy = Py_NewRef(original);
    }
    if (copy == original) pairs.count = place;
    else pairs.items[place] = Py_XNewRef(copy);
    return copy;
}

/* Append to `signature` all that can change in an object, with its parts as addresses. The loan keeps those alive. */
static int sign(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    if (is_atom(type)) return 0;
    int failed = push(&signature, type);
    if (type == &PyArray_Type) {
        PyArrayObject *array = (PyArrayObject *)object;
        failed |= push(&signature, PyArray_DESCR(array)) | push(&signature, PyArray_DATA(array));
        failed |= push(&signature, (void *)(intptr_t)PyArray_FLAGS(array));
        for (int axis = 0; axis < PyArray_NDIM(array); axis++)
            failed |= push(&signature, (void *)PyArray_DIM(array, axis)) |
                      push(&signature, (void *)PyArray_STRIDE(array, axis));
    } else if (PyList_Check(object)) {
        for (Py_ssize_t i = 0; i < Py_SIZE(object); i++) failed |= push(&signature, PyList_GET_ITEM(object, i));
    } else if (PyDict_Check(object)) {
        PyObject *key, *value;
        for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);)
            failed |= push(&signature, key) | push(&signature, value);
    }
    FOR_EACH_SLOT(object, offset) failed |= push(&signature, SLOT(object, offset));
    if (has_dict(type)) failed |= push(&signature, attributes_of(object).dict);
    return failed | push(&signature, &signature); /* No part has this address, so it marks the end. */
}

/* ---- id() and hash() ---- */

static int index_loan(Loan *loan) {
    for (Py_ssize_t i = 0; i < loan->parts; i++) {
        if (!COPY(loan, i)) continue;
        PyObject *key = PyLong_FromVoidPtr(COPY(loan, i)), *value = PyLong_FromVoidPtr(ORIGINAL(loan, i));
        int result = key && value ? PyDict_SetItem(originals, key, value) : -1;
        Py_XDECREF(key);
        Py_XDECREF(value);
        if (result < 0) return -1;
    }
    return 0;
}

/* Borrowed. It is the object itself unless that is a copy. */
static PyObject *original_of(PyObject *object) {
    if (!loans.count || !is_copyable(Py_TYPE(object))) return object;
    for (; indexed < loans.count; indexed++)
        if (loans.items[indexed] && index_loan(loans.items[indexed]) < 0) return NULL;
    PyObject *key = PyLong_FromVoidPtr(object);
    if (!key) return NULL;
    PyObject *found = PyDict_GetItemWithError(originals, key);
    Py_DECREF(key);
    return found ? PyLong_AsVoidPtr(found) : object;
}

static PyObject *id_of_original(PyObject *module, PyObject *object) {
    PyObject *original = original_of(object);
    return original ? real_id.ml_meth(module, original) : NULL;
}

static Py_hash_t hash_of_original(PyObject *object) {
    PyObject *original = original_of(object);
    return original ? PyBaseObject_Type.tp_hash(original) : -1;
}

/* ---- Loans ---- */

static PyObject **slot_of(PyObject *container, Py_ssize_t slot) {
    if (!PyDict_Check(container))
        return 0 <= slot && slot < Py_SIZE(container) ? &PySequence_Fast_ITEMS(container)[slot] : NULL;
    PyDictKeysObject *keys = ((PyDictObject *)container)->ma_keys;
    if (slot >= keys->dk_nentries) return NULL;
    return DK_IS_UNICODE(keys) ? &DK_UNICODE_ENTRIES(keys)[slot].me_value : &DK_ENTRIES(keys)[slot].me_value;
}

/* Drop our reference to a copy, which must be the last unless its holder is about to be released too. */
static void release(PyObject *copy) {
    if (PyDict_GET_SIZE(originals)) {
        PyObject *key = PyLong_FromVoidPtr(copy);
        if (!key || PyDict_DelItem(originals, key) < 0) PyErr_Clear();
        Py_XDECREF(key);
    }
    Py_DECREF(copy);
}

static int is_unchanged_and_idle(Loan *loan) {
    signature.count = 0;
    for (Py_ssize_t i = 0; i < loan->parts; i++) {
        PyObject *copy = COPY(loan, i);
        /* One reference is ours, and the other its holder's. */
        if (!copy || Py_REFCNT(copy) != 2 || is_weakly_held(copy) || sign(copy)) return 0;
    }
    size_t size = loan->words * sizeof(void *);
    return signature.count == loan->words && (!size || !memcmp(signature.items, loan->data + 2 * loan->parts, size));
}

/* Returns whether the loan is over: the original is back in its slot, or the program has dropped the record. */
static int settle(Loan *loan) {
    PyObject **slot = slot_of(loan->container, loan->slot), *root = COPY(loan, 0);
    int returned = root && slot && *slot == root && is_unchanged_and_idle(loan), remaining = 0;
    if (returned) {
        *slot = ORIGINAL(loan, 0);
        Py_DECREF(root);
    } else if (root && Py_REFCNT(root) > 1) {
        return 0;
    }
    for (Py_ssize_t i = 0; i < loan->parts; i++) {
        PyObject *copy = COPY(loan, i);
        if (copy && (returned || Py_REFCNT(copy) == 1)) {
            loan->data[2 * i] = NULL;
            release(copy);
        }
        remaining |= COPY(loan, i) != NULL;
    }
    if (!returned && !remaining) Py_DECREF(ORIGINAL(loan, 0));
    return !remaining;
}

static void settle_loans(void) {
    if (settling) return;
    settling = 1;
    /* A dataset may keep or change every record, so old loans are looked at only when there are twice as many. */
    Py_ssize_t first = old_loans >= recheck_at ? 0 : old_loans;
    for (Py_ssize_t i = first; i < loans.count; i++) {
        if (settle(loans.items[i])) {
            PyMem_Free(loans.items[i]);
            loans.items[i] = NULL;
        }
    }
    Py_ssize_t kept = first, kept_indexed = Py_MIN(indexed, first);
    for (Py_ssize_t i = first; i < loans.count; i++) {
        if (!loans.items[i]) continue;
        loans.items[kept++] = loans.items[i];
        kept_indexed += i < indexed;
    }
    loans.count = old_loans = kept, indexed = kept_indexed;
    if (!first) recheck_at = 2 * kept + 64;
    unsettled = settling = 0;
}

static Loan *record_loan(PyObject *container, Py_ssize_t slot) {
    signature.count = 0;
    for (Py_ssize_t i = 0; i < pairs.count; i += 2)
        if (sign(pairs.items[i])) return NULL;
    Loan *loan = PyMem_Malloc(sizeof(Loan) + (pairs.count + signature.count) * sizeof(void *));
    if (!loan || push(&loans, loan) < 0) return PyMem_Free(loan), NULL;
    loan->container = container, loan->slot = slot, loan->parts = pairs.count / 2, loan->words = signature.count;
    memcpy(loan->data, pairs.items, pairs.count * sizeof(void *));
    if (signature.count) memcpy(loan->data + pairs.count, signature.items, signature.count * sizeof(void *));
    for (Py_ssize_t i = 0; i < loan->parts; i++) {
        PyTypeObject *type = Py_TYPE(COPY(loan, i));
        if (is_python_class(type) && type->tp_hash == PyBaseObject_Type.tp_hash) type->tp_hash = hash_of_original;
    }
    unsettled += loan->parts;
    return loan;
}

/* Put a copy in a slot, if its record can be copied. Failing to is never an error. */
static void lend(PyObject *container, Py_ssize_t position) {
    PyObject **slot = slot_of(container, position);
    if (settling || loans.count >= most_loans) return;
    if (!slot || !*slot || Py_REFCNT(*slot) != 1 || !is_copyable(Py_TYPE(*slot))) return;
    int collecting = PyGC_Disable();
    pairs.count = 0;
    PyObject *copy = copy_part(*slot, 0);
    if (copy && copy != *slot && record_loan(container, position)) {
        *slot = copy;
    } else {
        PyErr_Clear();
        Py_XDECREF(copy);
        for (Py_ssize_t i = 0; i < pairs.count; i += 2)
            if (pairs.items[i]) release(pairs.items[i]);
    }
    if (collecting) PyGC_Enable();
}

/* ---- The methods of a container that lends ---- */

static PyObject *index_sequence(PyObject *self, PyObject *key) {
    binaryfunc subscript = (PyList_Check(self) ? &PyList_Type : &PyTuple_Type)->tp_as_mapping->mp_subscript;
    if (unsettled > MOST_UNSETTLED) settle_loans();
    if (!PyIndex_Check(key)) return subscript(self, key);
    PyObject *index = PyNumber_Index(key);
    if (!index) return NULL;
    Py_ssize_t position = PyNumber_AsSsize_t(index, NULL);
    lend(self, position < 0 ? position + Py_SIZE(self) : position);
    Py_SETREF(index, subscript(self, index));
    return index;
}

static Py_ssize_t entry_at(PyDictKeysObject *keys, size_t bucket) {
    switch (keys->dk_log2_index_bytes - keys->dk_log2_size) {
    case 0: return ((int8_t *)keys->dk_indices)[bucket];
    case 1: return ((int16_t *)keys->dk_indices)[bucket];
    case 2: return ((int32_t *)keys->dk_indices)[bucket];
    default: return ((int64_t *)keys->dk_indices)[bucket];
    }
}

/* Lend the first value whose key has this key's hash, which is harmless even if the keys differ. If they are equal
 * ints, return that value, borrowed: the dict's own lookup would write to the stored key's reference count. */
static PyObject *lend_value(PyObject *self, PyObject *key) {
    if (unsettled > MOST_UNSETTLED) settle_loans();
    if (!is_atom(Py_TYPE(key)) && !is_numpy_number(Py_TYPE(key)) && !PyTuple_CheckExact(key)) return NULL;
    Py_hash_t hash = PyObject_Hash(key);
    if (hash == -1) return PyErr_Clear(), NULL; /* The dict's own lookup raises it again. */
    if (((PyDictObject *)self)->ma_values) return NULL;
    PyDictKeysObject *keys = ((PyDictObject *)self)->ma_keys;
    size_t mask = ((size_t)1 << keys->dk_log2_size) - 1, bucket = hash & mask, perturb = hash;
    for (Py_ssize_t entry; (entry = entry_at(keys, bucket)) != DKIX_EMPTY;) {
        if (entry >= 0) {
            PyObject *stored = DK_IS_UNICODE(keys) ? DK_UNICODE_ENTRIES(keys)[entry].me_key : DK_ENTRIES(keys)[entry].me_key;
            if (hash == (DK_IS_UNICODE(keys) ? ((PyASCIIObject *)stored)->hash : DK_ENTRIES(keys)[entry].me_hash)) {
                lend(self, entry);
                if (!PyLong_CheckExact(key) || !PyLong_CheckExact(stored)) return NULL;
                PyObject *equal = PyLong_Type.tp_richcompare(key, stored, Py_EQ);
                Py_DECREF(equal);
                return equal == Py_True ? *slot_of(self, entry) : NULL;
            }
        }
        perturb >>= 5;
        bucket = (bucket * 5 + perturb + 1) & mask;
    }
    return NULL;
}

static PyObject *index_dict(PyObject *self, PyObject *key) {
    PyObject *value = lend_value(self, key);
    return value ? Py_NewRef(value) : PyDict_Type.tp_as_mapping->mp_subscript(self, key);
}

static PyObject *get_from_dict(PyObject *self, PyObject *arguments) {
    PyObject *key, *fallback = Py_None;
    if (!PyArg_UnpackTuple(arguments, "get", 1, 2, &key, &fallback)) return NULL;
    PyObject *value = lend_value(self, key);
    if (!value && !(value = PyDict_GetItemWithError(self, key)) && PyErr_Occurred()) return NULL;
    return Py_NewRef(value ? value : fallback);
}

/* ---- The module ---- */

static PyObject *methods_for(PyObject *module, PyObject *type) {
    static PyMethodDef sequence = {"__getitem__", index_sequence, METH_O, NULL};
    static PyMethodDef item = {"__getitem__", index_dict, METH_O, NULL}, get = {"get", get_from_dict, METH_VARARGS, NULL};
    if (type == (PyObject *)&PyList_Type || type == (PyObject *)&PyTuple_Type)
        return Py_BuildValue("{sN}", "__getitem__", PyDescr_NewMethod((PyTypeObject *)type, &sequence));
    if (type != (PyObject *)&PyDict_Type) return PyErr_Format(PyExc_TypeError, "expected list, tuple or dict");
    return Py_BuildValue("{sNsN}", "__getitem__", PyDescr_NewMethod(&PyDict_Type, &item), "get",
                         PyDescr_NewMethod(&PyDict_Type, &get));
}

static PyObject *start_lending(PyObject *module, PyObject *arguments) {
    PyObject *container;
    PyTypeObject *subclass;
    if (!PyArg_ParseTuple(arguments, "OO!", &container, &PyType_Type, &subclass)) return NULL;
    PyTypeObject *type = Py_TYPE(container);
    if (subclass->tp_base != type || subclass->tp_basicsize != type->tp_basicsize || has_dict(subclass) != has_dict(type))
        return PyErr_Format(PyExc_TypeError, "expected a direct subclass of the container's type, of the same layout");
    if (!is_python_class(type)) {
        Py_SET_TYPE(container, (PyTypeObject *)Py_NewRef(subclass));
    } else { /* Python's own assignment knows what an instance's attributes need. */
        PyObject *name = PyUnicode_FromString("__class__");
        int result = name ? PyObject_GenericSetAttr(container, name, (PyObject *)subclass) : -1;
        Py_XDECREF(name);
        if (result < 0) return NULL;
    }
    Py_INCREF(container); /* Loans borrow it, and freeing it would write to every page of its records. */

    most_loans += PyDict_Check(container) ? PyDict_GET_SIZE(container) : Py_SIZE(container);

    /* Changing the function itself also reaches the names that were bound to it before the fork. */
    PyObject *id = PyDict_GetItemString(PyEval_GetBuiltins(), "id");
    if (!real_id.ml_meth && id && PyCFunction_CheckExact(id) && PyCFunction_GET_FLAGS(id) == METH_O) {
        our_id = real_id = *((PyCFunctionObject *)id)->m_ml;
        our_id.ml_meth = id_of_original;
        ((PyCFunctionObject *)id)->m_ml = &our_id;
        PyObject *hash = PyObject_GetAttrString((PyObject *)&PyBaseObject_Type, "__hash__");
        if (!hash) return NULL;
        ((PyWrapperDescrObject *)hash)->d_wrapped = hash_of_original; /* What `super().__hash__()` calls. */
        Py_DECREF(hash);
    }
    Py_RETURN_NONE;
}

static PyObject *end_loans(PyObject *module, PyObject *unused) {
    settle_loans();
    return PyLong_FromSsize_t(loans.count);
}

static PyObject *can_copy(PyObject *module, PyObject *object) {
    return PyBool_FromLong(is_copyable(Py_TYPE(object)) && !is_weakly_held(object) && is_short(object));
}

/* The two loops each miss the cache at every step, and apart the processor can overlap their misses. */
static PyObject *take_ints(PyObject *module, PyObject *arguments) {
    PyObject *list;
    Py_buffer places, out;
    if (!PyArg_ParseTuple(arguments, "Oy*w*", &list, &places, &out)) return NULL;
    Py_ssize_t count = places.len / 8, found = 0, done = 0;
    const int64_t *from = places.buf;
    int64_t *to = out.buf;
    for (; PyList_Check(list) && out.len == places.len && found < count; found++) {
        if (from[found] < 0 || from[found] >= PyList_GET_SIZE(list)) break;
        to[found] = (intptr_t)PyList_GET_ITEM(list, from[found]);
        __builtin_prefetch((void *)(intptr_t)to[found]);
    }
    for (int overflow = 0; done < found && PyLong_CheckExact((PyObject *)(intptr_t)to[done]); done++) {
        to[done] = PyLong_AsLongLongAndOverflow((PyObject *)(intptr_t)to[done], &overflow);
        if (overflow) break;
    }
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done == count);
}

static PyMethodDef functions[] = {
    {"take_ints", take_ints, METH_VARARGS, NULL},
    {"methods_for", methods_for, METH_O, NULL},
    {"start_lending", start_lending, METH_VARARGS, NULL},
    {"end_loans", end_loans, METH_NOARGS, NULL},
    {"can_copy", can_copy, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copy_on_read", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__copy_on_read(void) {
    import_array();
    namespace_type = Py_TYPE(PySys_GetObject("implementation"));
    python_class = (PyTypeObject *)PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "Example");
    originals = PyDict_New();
    no_arguments = PyTuple_New(0);
    borrowed_memory = PyCapsule_New(&borrowing, "mem_handler", NULL);
    return python_class && originals && no_arguments && borrowed_memory ? PyModule_Create(&definition) : NULL;
}
