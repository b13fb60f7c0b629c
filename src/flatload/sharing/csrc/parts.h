/* The kinds of object that can be copied. For each: what it refers to, how it is cloned, and how a change to the clone
 * is written back. All of it reads the original through borrowed references, and runs no Python code. */

#define LONGEST_ATOM 32768 /* Passing a longer string by reference copies only the page that its header is in. */

typedef enum {
    UNKNOWN,
    ATOM,    /* A number or string. */
    VALUE,   /* Another immutable object that is written in C, such as a datetime. */
    WEAK_REFERENCE,
    ARRAY,
    TENSOR,
    INSTANCE, /* This and the rest may be of a Python class, which adds slots and attributes. */
    TUPLE,
    LIST,
    DICT,
    SET,
} Kind;

static PyTypeObject *namespace_type, *decimal_type, *timezone_type;
static PyObject *no_arguments, *borrowed_memory, *negate_decimal;
/* A tuple of classes that are immutable by contract, so that what changes is a cache. */
static PyObject *constant_types;

static int lies_in(Py_ssize_t offset, PyTypeObject *type) {
    return type->tp_base->tp_basicsize <= offset && offset < type->tp_basicsize;
}

/* The builtin type whose layout this one extends with nothing but slots and a dict, or NULL. */
static PyTypeObject *builtin_base(PyTypeObject *type) {
    if (type->tp_finalize || type->tp_del) return NULL;
    for (; KNOWN_PYTHON && is_python_class(type); type = type->tp_base) {
        Py_ssize_t fields = Py_SIZE(type) + lies_in(type->tp_weaklistoffset, type) + lies_in(type->tp_dictoffset, type);
        /* Before Python 3.12, a tuple's dict lies after its items. */
        fields +=
            !(type->tp_flags & Py_TPFLAGS_MANAGED_DICT) && type->tp_dictoffset < 0 && !type->tp_base->tp_dictoffset;
        if (type->tp_basicsize - type->tp_base->tp_basicsize != fields * (Py_ssize_t)sizeof(PyObject *)) return NULL;
        for (Py_ssize_t i = 0; i < Py_SIZE(type); i++)
            if (type->tp_members[i].type != T_OBJECT_EX) return NULL;
    }
    return type;
}

static Kind kind_of(PyTypeObject *type) {
    if (type == &PyFloat_Type || type == &PyUnicode_Type || type == &PyLong_Type || type == &PyBytes_Type) return ATOM;
    if (type == &PyArray_Type) return ARRAY;
    if (KNOWN_PYTHON && type == torch.type) return TENSOR;
    PyTypeObject *base = builtin_base(type);
    if (base == &PyDict_Type) return DICT;
    if (base == &PyList_Type) return LIST;
    if (base == &PyTuple_Type) return TUPLE;
    if (type == decimal_type || type == &PyComplex_Type) return VALUE;
    if (!(type->tp_flags & Py_TPFLAGS_HEAPTYPE) && PyType_IsSubtype(type, &PyNumberArrType_Type)) return VALUE;
    if (!KNOWN_PYTHON || !base) return UNKNOWN;
    if (base == &PyBaseObject_Type || base == namespace_type) return INSTANCE;
    if (base == &PySet_Type || base == &PyFrozenSet_Type) return SET;
    if (type == &_PyWeakref_RefType) return WEAK_REFERENCE;
    PyDateTime_CAPI *api = PyDateTimeAPI;
    int is_time = type == api->DateTimeType || type == api->DateType || type == api->TimeType || type == api->DeltaType;
    return is_time || type == timezone_type || type == &PyDatetimeArrType_Type ? VALUE : UNKNOWN;
}

static int is_constant(PyTypeObject *type) {
    for (Py_ssize_t i = 0; constant_types && i < Py_SIZE(constant_types); i++)
        if (PyTuple_GET_ITEM(constant_types, i) == (PyObject *)type) return 1;
    return 0;
}

static int is_aware(PyObject *value) {
    return (PyDateTime_Check(value) || PyTime_Check(value)) && ((PyDateTime_Time *)value)->hastzinfo;
}

/* Whether its references lie at fixed offsets, from `*first` to its end, and so what its size is. */
static Py_ssize_t size_of_value(PyObject *value, Py_ssize_t *first) {
    Py_ssize_t size = Py_TYPE(value)->tp_basicsize;
    if (PyDateTime_Check(value) || PyTime_Check(value)) {
        *first = size - sizeof(PyObject *); /* Only an aware one has room for its last field. */
        return is_aware(value) ? size : *first;
    }
    *first = Py_IS_TYPE(value, timezone_type) ? (Py_ssize_t)sizeof(PyObject) : size;
    return size;
}

/* The bytes that lie together with an object's reference count. */
static Py_ssize_t header_size(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    if (PyUnicode_Check(object)) return 48 + PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object);
    if (PyBytes_Check(object) || PyTuple_Check(object)) return 40 + Py_SIZE(object) * type->tp_itemsize;
    return type == torch.type ? 512 : Py_MAX(type->tp_basicsize + 16 * PyType_IS_GC(type), 32);
}

/* ---- What an object refers to ---- */

#define FOR_EACH_SLOT(object, offset)                                                          \
    for (PyTypeObject *owner = Py_TYPE(object); is_python_class(owner); owner = owner->tp_base) \
        for (Py_ssize_t i = 0, offset; i < Py_SIZE(owner) && (offset = owner->tp_members[i].offset); i++)

/* References are listed in three runs: fields, which may be NULL; attributes, as names and values; items. */
typedef struct { int fields, attributes, items, end; } Runs;

static Runs list_references(PyObject *object, Kind kind, Objects *out) {
    Runs runs = {.fields = out->count};
    if (kind == ARRAY) PUSH(*out, PyArray_BASE((PyArrayObject *)object));
    if (kind == VALUE)
        for (Py_ssize_t offset, size = size_of_value(object, &offset); offset < size; offset += sizeof(PyObject *))
            PUSH(*out, FIELD(object, offset));
    if (kind >= INSTANCE) FOR_EACH_SLOT(object, offset) PUSH(*out, FIELD(object, offset));
    runs.attributes = out->count;
    if (kind >= TENSOR && has_dict(Py_TYPE(object))) list_attributes(object, out);
    runs.items = out->count;
    if (kind == DICT) list_entries(object, out);
    if (kind == SET) list_members(object, out);
    if (kind == LIST || kind == TUPLE) extend(out, PySequence_Fast_ITEMS(object), Py_SIZE(object));
    runs.end = out->count;
    return runs;
}

/* All else that can change in an object, as words. */
static void list_state(PyObject *object, Kind kind, Objects *out) {
    PUSH(*out, (PyObject *)Py_TYPE(object));
    if (kind == TENSOR) list_tensor_state(object, out);
    if (kind == SET) list_set_state(object, out);
    if (kind != ARRAY) return;
    PyArrayObject *array = (PyArrayObject *)object;
    PUSH(*out, (PyObject *)PyArray_DESCR(array)), PUSH(*out, (void *)(intptr_t)PyArray_FLAGS(array));
    PUSH(*out, PyArray_DATA(array));
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        PUSH(*out, (void *)PyArray_DIM(array, axis)), PUSH(*out, (void *)PyArray_STRIDE(array, axis));
}

static int has_plain_keys(PyObject *dict) {
    PyObject *key;
    for (Py_ssize_t position = 0; !has_only_text_keys(dict) && PyDict_Next(dict, &position, &key, NULL);)
        if (!is_plain_key(key, 2)) return 0;
    return 1;
}

static int is_plain_array(PyArrayObject *array) {
    int known = PyArray_TYPE(array) < NPY_NTYPES_LEGACY && !PyDataType_REFCHK(PyArray_DESCR(array));
    return known && !(PyArray_FLAGS(array) & NPY_ARRAY_WRITEBACKIFCOPY);
}

/* Whether its attributes are its own, and its keys can be put in another dict or set without running Python code. */
static int has_plain_contents(PyObject *object, Kind kind) {
    static Objects members;
    PyObject *dict = kind >= TENSOR && has_dict(Py_TYPE(object)) ? dict_of(object) : NULL;
    if (dict && !(Py_REFCNT(dict) == 1 && PyDict_CheckExact(dict) && has_plain_keys(dict))) return 0;
    members.count = 0;
    if (kind == SET) list_members(object, &members);
    if (kind == TENSOR) list_attributes(object, &members);
    for (Py_ssize_t i = 0; i < members.count; i++)
        if (kind == TENSOR || !is_plain_key(members.items[i], 2)) return 0;
    return kind != DICT || has_plain_keys(object);
}

static Py_ssize_t count_items(PyObject *object, Kind kind) {
    return kind == DICT      ? 2 * PyDict_GET_SIZE(object)
           : kind == SET     ? PySet_GET_SIZE(object)
           : kind > INSTANCE ? Py_SIZE(object)
                             : 0;
}

/* Nobody can ask for the interned strings inside a constant by identity. */
static int can_clone(PyObject *object, Kind kind, int in_constant) {
    switch (kind) {
    case UNKNOWN: return 0;
    case ATOM:
        if (PyUnicode_CheckExact(object) &&
            (!PyUnicode_IS_COMPACT(object) || (PyUnicode_CHECK_INTERNED(object) && !in_constant)))
            return 0;
        return header_size(object) <= LONGEST_ATOM;
    case VALUE: return 1;
    case WEAK_REFERENCE: return !((PyWeakReference *)object)->wr_callback;
    case ARRAY: return is_plain_array((PyArrayObject *)object);
    case TENSOR:
        if (!is_plain_tensor(object) || (impl_of(object)->autograd && !is_outside_autograd(object))) return 0;
        return has_plain_contents(object, kind);
    default: return has_plain_contents(object, kind);
    }
}

/* ---- Cloning. `references` are the clone's, as `list_references` orders them. ---- */

static PyObject *negate(PyObject *number) {
    return PyLong_CheckExact(number) ? PyNumber_Negative(number)
                                     : PyObject_Vectorcall(negate_decimal, &number, 1, NULL);
}

static PyObject *negate_twice(PyObject *number) {
    PyObject *negated = negate(number), *copy = negated ? negate(negated) : NULL;
    Py_XDECREF(negated);
    return copy;
}

static PyObject *clone_atom(PyObject *original) {
    if (PyFloat_CheckExact(original)) return PyFloat_FromDouble(PyFloat_AS_DOUBLE(original));
    if (PyLong_CheckExact(original)) {
        int overflow;
        long long value = PyLong_AsLongLongAndOverflow(original, &overflow);
        return overflow ? negate_twice(original) : PyLong_FromLongLong(value);
    }
    if (PyBytes_CheckExact(original)) {
        /* Never a common one-byte object. */
        PyObject *copy = PyBytes_FromStringAndSize(NULL, PyBytes_GET_SIZE(original));
        if (copy) memcpy(PyBytes_AS_STRING(copy), PyBytes_AS_STRING(original), PyBytes_GET_SIZE(original));
        return copy;
    }
    PyObject *copy = PyUnicode_New(PyUnicode_GET_LENGTH(original), PyUnicode_MAX_CHAR_VALUE(original));
    if (copy && PyUnicode_GET_LENGTH(original)) {
        memcpy(PyUnicode_DATA(copy), PyUnicode_DATA(original),
               PyUnicode_GET_LENGTH(original) * PyUnicode_KIND(original));
        ((PyASCIIObject *)copy)->hash = ((PyASCIIObject *)original)->hash; /* A dict reads it from its key. */
    }
    return copy;
}

static PyObject *clone_value(PyObject *original, PyObject **references) {
    if (Py_IS_TYPE(original, decimal_type)) return negate_twice(original);
    Py_ssize_t offset, size = size_of_value(original, &offset);
    PyObject *copy = Py_TYPE(original)->tp_alloc(Py_TYPE(original), is_aware(original));
    if (copy) memcpy(copy + 1, original + 1, size - sizeof(PyObject));
    for (; copy && offset < size; offset += sizeof(PyObject *)) FIELD(copy, offset) = Py_XNewRef(*references++);
    return copy;
}

static void *refuse_resize(void *context, void *memory, size_t size) { return NULL; }
static void leave_allocated(void *context, void *memory, size_t size) {}
static PyDataMem_Handler borrowing = {"flatload", 1, {.realloc = refuse_resize, .free = leave_allocated}};

/* A second header over the same elements, so that writes to those need no care. If the original owns them, this says
 * that it does too, but through an allocator that never frees. */
static PyObject *clone_array(PyArrayObject *original, PyObject *base) {
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(original));
    PyObject *copy = PyArray_NewFromDescr(&PyArray_Type, dtype, PyArray_NDIM(original), PyArray_DIMS(original),
                                          PyArray_STRIDES(original), PyArray_DATA(original), 0, NULL);
    if (copy) {
        ((PyArrayObject_fields *)copy)->flags = PyArray_FLAGS(original);
        ((PyArrayObject_fields *)copy)->base = Py_XNewRef(base);
        if (PyArray_FLAGS(original) & NPY_ARRAY_OWNDATA)
            ((PyArrayObject_fields *)copy)->mem_handler = Py_NewRef(borrowed_memory);
    }
    return copy;
}

/* An object of the original's class that refers to nothing yet. */
static PyObject *new_empty(PyObject *original, Kind kind) {
    PyTypeObject *type = Py_TYPE(original), *base = builtin_base(type);
    if (kind == TUPLE) return new_tuple(type, Py_SIZE(original));
    if (type == &PyList_Type) return PyList_New(0);
    if (base == &PyBaseObject_Type) return type->tp_alloc(type, 0);
    return base->tp_new(type, no_arguments, NULL);
}

static int put_all(PyObject *dict, PyObject **references, Py_ssize_t start, Py_ssize_t stop) {
    for (Py_ssize_t i = start; i < stop; i += 2)
        if (PyDict_SetItem(dict, references[i], references[i + 1]) < 0) return -1;
    return 0;
}

/* Give a list or set these items in place of its own. Counts no reference. */
static int set_items(PyObject *object, Kind kind, PyObject *model, PyObject **items, Py_ssize_t count) {
    if (kind == SET) return set_table(object, model, items);
    PyListObject *list = (PyListObject *)object;
    if (kind == LIST && count > list->allocated) {
        Py_ssize_t room = list->allocated ? Py_MAX(((PyListObject *)model)->allocated, count) : count;
        PyObject **larger = PyMem_Realloc(list->ob_item, room * sizeof *larger);
        if (!larger) return -1;
        list->ob_item = larger, list->allocated = room;
    }
    if (count) memcpy(PySequence_Fast_ITEMS(object), items, count * sizeof *items);
    Py_SET_SIZE(object, count);
    return 0;
}

static int fill(PyObject *copy, PyObject *original, Kind kind, PyObject **references, Runs runs) {
    Py_ssize_t field = runs.fields;
    FOR_EACH_SLOT(copy, offset) FIELD(copy, offset) = Py_XNewRef(references[field++]);
    if (runs.attributes < runs.items) {
        PyObject *dict = PyObject_GenericGetDict(copy, NULL);
        int result = dict ? put_all(dict, references, runs.attributes, runs.items) : -1;
        Py_XDECREF(dict);
        if (result < 0) return -1;
    }
    if (kind == INSTANCE) return 0;
    if (kind == DICT) return put_all(copy, references, runs.items, runs.end);
    if (set_items(copy, kind, original, references + runs.items, runs.end - runs.items) < 0) return -1;
    for (Py_ssize_t i = runs.items; i < runs.end; i++) Py_INCREF(references[i]);
    return 0;
}

/* ---- Writing back. It touches only what was changed, as the same write to the original would have. ---- */

static Objects dropped; /* References to let go of once the loans are in order again, since that may run Python code. */

/* Count the references that an object has gained and lost. */
static void exchange(PyObject **old, Py_ssize_t old_count, PyObject **new, Py_ssize_t new_count) {
    static Map lost;
    map_clear(&lost);
    for (Py_ssize_t i = 0; i < old_count; i++)
        if (old[i]) map_set(&lost, old[i], map_get(&lost, old[i]) + 1);
    for (Py_ssize_t i = 0; i < new_count; i++) {
        intptr_t count = new[i] ? map_get(&lost, new[i]) : 0;
        if (count) probe(&lost, new[i])->value--;
        else Py_XINCREF(new[i]);
    }
    for (Py_ssize_t i = 0; i < old_count; i++)
        if (old[i] && map_get(&lost, old[i])) probe(&lost, old[i])->value--, PUSH(dropped, old[i]);
}

/* Set or, without a value, delete an item of a dict or an attribute. An instance that has no dict doesn't get one. */
static int put(PyObject *object, int is_attribute, PyObject *key, PyObject *value) {
    if (is_attribute && !dict_of(object) && PyUnicode_CheckExact(key) && !is_data_descriptor(Py_TYPE(object), key))
        return PyObject_GenericSetAttr(object, key, value);
    PyObject *dict = is_attribute ? PyObject_GenericGetDict(object, NULL) : Py_NewRef(object);
    int result = !dict ? -1 : value ? PyDict_SetItem(dict, key, value) : PyDict_DelItem(dict, key);
    Py_XDECREF(dict);
    return result;
}

/* The keys that kept their order stay. The other old ones go, and then the remaining new ones are added. */
static int update(PyObject *object, int is_attribute, PyObject **old, Py_ssize_t old_count, PyObject **new,
                  Py_ssize_t new_count) {
    PyObject **new_end = new + new_count;
    for (PyObject **end = old + old_count; old < end; old += 2) {
        int stays = new < new_end && *new == *old;
        if (!stays) PUSH(dropped, Py_NewRef(old[0]));
        if (!stays || new[1] != old[1]) {
            PUSH(dropped, Py_NewRef(old[1]));
            if (out_of_memory || put(object, is_attribute, *old, stays ? new[1] : NULL) < 0) return -1;
        }
        new += 2 * stays;
    }
    for (; new < new_end; new += 2)
        if (put(object, is_attribute, new[0], new[1]) < 0) return -1;
    return 0;
}

static void write_array_back(PyArrayObject_fields *copy, PyArrayObject_fields *original) {
    PyArrayObject_fields old = *original;
    original->nd = copy->nd, original->dimensions = copy->dimensions, original->strides = copy->strides;
    copy->nd = old.nd, copy->dimensions = old.dimensions, copy->strides = old.strides;
    original->descr = copy->descr, copy->descr = old.descr, original->flags = copy->flags;
    if (copy->data == old.data) return;
    original->data = copy->data, original->base = copy->base, original->mem_handler = copy->mem_handler;
    copy->data = old.data, copy->base = old.base, copy->mem_handler = old.mem_handler, copy->flags = old.flags;
}

/* Make the original what its copy is. `new` has the copy's references, with originals in the places of copies. */
static int write_back(PyObject *copy, PyObject *original, Kind kind, PyObject **new, Runs to) {
    static Objects scratch;
    if (kind == ARRAY) write_array_back((PyArrayObject_fields *)copy, (PyArrayObject_fields *)original);
    if (kind == TENSOR) write_tensor_back(copy, original);
    if (kind < INSTANCE) return 0;
    scratch.count = 0;
    Runs from = list_references(original, kind, &scratch);
    if (out_of_memory) return -1;
    PyObject **old = scratch.items, **field = new + to.fields;
    exchange(old, from.attributes, field, from.attributes);
    FOR_EACH_SLOT(original, offset) {
        if (FIELD(original, offset) != *field) FIELD(original, offset) = *field;
        field++;
    }
    if (update(original, 1, old + from.attributes, from.items - from.attributes, new + to.attributes,
               to.items - to.attributes) < 0)
        return -1;
    if (kind == DICT)
        return update(original, 0, old + from.items, from.end - from.items, new + to.items, to.end - to.items);
    if (kind != LIST && kind != SET) return 0;
    if (set_items(original, kind, copy, new + to.items, to.end - to.items) < 0) return -1;
    exchange(old + from.items, from.end - from.items, new + to.items, to.end - to.items);
    return 0;
}
