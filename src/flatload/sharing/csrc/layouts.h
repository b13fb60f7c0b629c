/* All that depends on the version of Python. On a later one than these, only the public layouts are read: lists and
 * tuples lend, and dicts, lists, tuples, arrays and plain values are copied. */

#if KNOWN_PYTHON
#include <internal/pycore_dict.h>
#include <internal/pycore_object.h>
#endif

#define FIELD(object, offset) (*(PyObject **)((char *)(object) + (offset)))

static PyTypeObject *python_class;

static int is_python_class(PyTypeObject *type) { return type->tp_dealloc == python_class->tp_dealloc; }

static int has_dict(PyTypeObject *type) { return type->tp_dictoffset || type->tp_flags & Py_TPFLAGS_MANAGED_DICT; }

static void list_entries(PyObject *dict, Objects *out) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) PUSH(*out, key), PUSH(*out, value);
}

static PyWeakReference *first_weak_reference(PyObject *object) {
    Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
    return offset > 0 || (KNOWN_PYTHON && offset) ? (PyWeakReference *)FIELD(object, offset) : NULL;
}

static void move_weak_references(PyObject *from, PyObject *to) {
    Py_ssize_t offset = Py_TYPE(from)->tp_weaklistoffset;
    for (PyWeakReference *weak = first_weak_reference(from); weak; weak = weak->wr_next) weak->wr_object = to;
    FIELD(to, offset) = FIELD(from, offset), FIELD(from, offset) = NULL;
}

#if KNOWN_PYTHON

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

static PyObject *dict_of(PyObject *object) { return attributes_of(object).dict; }

/* Where the value that was set `position`th lies, or -1 past the last. */
static int place_of_value(PyDictValues *values, int position) {
#if PY_VERSION_HEX < 0x030D0000
    return position < ((uint8_t *)values)[-2] ? ((uint8_t *)values)[-3 - position] : -1;
#else
    return position < values->size ? get_insertion_order_array(values)[position] : -1;
#endif
}

static void list_attributes(PyObject *object, Objects *out) {
    Attributes held = attributes_of(object);
    if (held.dict) list_entries(held.dict, out);
    for (int position = 0, place; held.values && (place = place_of_value(held.values, position)) >= 0; position++) {
        PUSH(*out, DK_UNICODE_ENTRIES(((PyHeapTypeObject *)Py_TYPE(object))->ht_cached_keys)[place].me_key);
        PUSH(*out, held.values->values[place]);
    }
}

/* Whether a dict uses its keys through the one reference that a class holds for all of its instances. */
static int shares_keys(PyObject *dict) { return ((PyDictObject *)dict)->ma_values != NULL; }

static int has_only_text_keys(PyObject *dict) { return DK_IS_UNICODE(((PyDictObject *)dict)->ma_keys); }

static int is_data_descriptor(PyTypeObject *type, PyObject *name) {
    PyObject *found = _PyType_Lookup(type, name);
    return found && Py_TYPE(found)->tp_descr_set;
}

/* A dict has two slots for each entry, of which the first is the key's. */
static Py_ssize_t count_dict_slots(PyObject *dict) {
    return shares_keys(dict) ? 0 : 2 * ((PyDictObject *)dict)->ma_keys->dk_nentries;
}

static PyObject **dict_slot(PyObject *dict, Py_ssize_t slot) {
    PyDictKeysObject *keys = ((PyDictObject *)dict)->ma_keys;
    if (DK_IS_UNICODE(keys))
        return slot % 2 ? &DK_UNICODE_ENTRIES(keys)[slot / 2].me_value : &DK_UNICODE_ENTRIES(keys)[slot / 2].me_key;
    return slot % 2 ? &DK_ENTRIES(keys)[slot / 2].me_value : &DK_ENTRIES(keys)[slot / 2].me_key;
}

static Py_ssize_t entry_at(PyDictKeysObject *keys, size_t bucket) {
    switch (keys->dk_log2_index_bytes - keys->dk_log2_size) {
    case 0: return ((int8_t *)keys->dk_indices)[bucket];
    case 1: return ((int16_t *)keys->dk_indices)[bucket];
    case 2: return ((int32_t *)keys->dk_indices)[bucket];
    default: return ((int64_t *)keys->dk_indices)[bucket];
    }
}

/* The slot of the first key that has this hash, or -1. */
static Py_ssize_t slot_with_hash(PyObject *dict, Py_hash_t hash) {
    PyDictKeysObject *keys = ((PyDictObject *)dict)->ma_keys;
    size_t mask = ((size_t)1 << keys->dk_log2_size) - 1, bucket = hash & mask, perturb = hash;
    for (Py_ssize_t entry; !shares_keys(dict) && (entry = entry_at(keys, bucket)) != DKIX_EMPTY;) {
        if (entry >= 0 && hash == (DK_IS_UNICODE(keys) ? ((PyASCIIObject *)*dict_slot(dict, 2 * entry))->hash
                                                       : DK_ENTRIES(keys)[entry].me_hash))
            return 2 * entry;
        perturb >>= 5;
        bucket = (bucket * 5 + perturb + 1) & mask;
    }
    return -1;
}

static PyObject *new_tuple(PyTypeObject *type, Py_ssize_t length) {
    PyObject *tuple = type == &PyTuple_Type ? PyTuple_New(length) : type->tp_alloc(type, length);
#if PY_VERSION_HEX >= 0x030E0000
    if (tuple) ((PyTupleObject *)tuple)->ob_hash = -1;
#endif
    return tuple;
}

/* Whether it is a float or an int of one digit, so that a copy of its bytes is a clone. */
static int is_short_number(PyObject *object) {
#if PY_VERSION_HEX < 0x030C0000
    int is_short = PyLong_CheckExact(object) && Py_ABS(Py_SIZE(object)) == 1;
#else
    int is_short = PyLong_CheckExact(object) && PyUnstable_Long_IsCompact((PyLongObject *)object);
#endif
    /* A debug build may link all objects. */
    return sizeof(PyObject) == 2 * sizeof(void *) && (is_short || PyFloat_CheckExact(object));
}

static int is_member(const setentry *entry) { return entry->key && entry->hash != -1; }

static void list_members(PyObject *set, Objects *out) {
    for (Py_ssize_t i = 0; i <= ((PySetObject *)set)->mask; i++)
        if (is_member(&((PySetObject *)set)->table[i])) PUSH(*out, ((PySetObject *)set)->table[i].key);
}

/* Give a set the table of another, and so its order, with `members` in place of the other's. Counts no reference. */
static int set_table(PyObject *object, PyObject *model, PyObject **members) {
    PySetObject *set = (PySetObject *)object, *from = (PySetObject *)model;
    if (set->mask != from->mask) {
        setentry *table = from->mask < PySet_MINSIZE ? set->smalltable : PyMem_New(setentry, from->mask + 1);
        if (!table) return -1;
        if (set->table != set->smalltable) PyMem_Free(set->table);
        set->table = table;
    }
    set->fill = from->fill, set->used = from->used, set->mask = from->mask, set->finger = from->finger;
    for (Py_ssize_t i = 0; i <= from->mask; i++)
        set->table[i] = (setentry){is_member(&from->table[i]) ? *members++ : from->table[i].key, from->table[i].hash};
    return 0;
}

/* What decides a set's order from now on, apart from its members. */
static void list_set_state(PyObject *object, Objects *out) {
    PySetObject *set = (PySetObject *)object;
    PUSH(*out, (void *)set->fill), PUSH(*out, (void *)set->mask), PUSH(*out, (void *)set->finger);
    for (Py_ssize_t i = 0; i <= set->mask; i++)
        if (set->table[i].key) PUSH(*out, (void *)i);
}

#else /* No object that needs these is copied. */

#define dict_of(object) ((PyObject *)NULL)
#define list_attributes(object, out) ((void)0)
#define shares_keys(dict) 1
#define has_only_text_keys(dict) 0
#define is_data_descriptor(type, name) 1
#define count_dict_slots(dict) 0
#define dict_slot(dict, slot) ((PyObject **)NULL)
#define slot_with_hash(dict, hash) -1
#define new_tuple(type, length) PyTuple_New(length)
#define is_short_number(object) 0
#define list_members(set, out) ((void)0)
#define set_table(set, model, members) -1
#define list_set_state(set, out) ((void)0)

#endif
