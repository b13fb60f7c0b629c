/* Slots are the references that can be replaced: the items of lists and tuples, and the keys and values of dicts.
 *
 * The index finds all the slots that hold an object. It is made before the fork, and each entry is checked against
 * its slot whenever it is used, so a stale one can only cause an object to be passed by reference.
 */

#define MOST_HOLDERS 64 /* An object with more is common to many records, and so costs little to pass by reference. */
#define MOST_INNER (1 << 24)
#define PAGE 4096
#define MOST_WRITTEN_PAGES 128

/* A container's slot. With `inner`, it is the slot of that number, from 1, in the list or tuple that lies there. */
typedef struct { PyObject *container; uint32_t slot, inner; } Place;

static int is_sequence(PyObject *object) { return PyList_Check(object) || PyTuple_Check(object); }

static Py_ssize_t count_slots(PyObject *container) {
    return is_sequence(container) ? Py_SIZE(container) : PyDict_Check(container) ? count_dict_slots(container) : 0;
}

static PyObject **slot_of(PyObject *container, Py_ssize_t slot) {
    if (slot < 0 || slot >= count_slots(container)) return NULL;
    return PyDict_Check(container) ? dict_slot(container, slot) : &PySequence_Fast_ITEMS(container)[slot];
}

static PyObject *item_at(PyObject *container, Py_ssize_t slot) {
    PyObject **found = slot_of(container, slot);
    return found ? *found : NULL;
}

/* For going through all of them. They come in pairs, between which a dict may keep a hash. */
typedef struct { PyObject **first; Py_ssize_t stride; } Slots;
#define SLOT(slots, slot) (slots).first[(slot) / 2 * (slots).stride + (slot) % 2]

static Slots slots_of(PyObject *container) {
    PyObject **first = slot_of(container, 0), **third = slot_of(container, 2);
    return (Slots){first, third ? third - first : 2};
}

/* The object that has the place's slot now. */
static PyObject *owner_of(Place place) {
    PyObject *owner = place.inner ? item_at(place.container, place.slot) : place.container;
    return owner && (!place.inner || is_sequence(owner)) ? owner : NULL;
}

static PyObject **resolve(Place place) {
    PyObject *owner = owner_of(place);
    return owner ? slot_of(owner, place.inner ? place.inner - 1 : place.slot) : NULL;
}

/* Whether a copy of it has its hash, which can be had without running the user's code. A NaN's is its address. */
static int is_plain_key(PyObject *key, int depth) {
    if (PyFloat_CheckExact(key)) return !isnan(PyFloat_AS_DOUBLE(key));
    if (!PyTuple_CheckExact(key))
        return PyUnicode_CheckExact(key) || PyLong_CheckExact(key) || PyBytes_CheckExact(key) || PyBool_Check(key) ||
               key == Py_None || (PyArray_IsScalar(key, Integer) && !(Py_TYPE(key)->tp_flags & Py_TPFLAGS_HEAPTYPE));
    for (Py_ssize_t i = 0; i < Py_SIZE(key); i++)
        if (!depth || !is_plain_key(PyTuple_GET_ITEM(key, i), depth - 1)) return 0;
    return 1;
}

static Py_hash_t hash_of_original(PyObject *object);

/* A key must keep its hash, and so must the items of a short tuple, which may be a key. */
static int is_replaceable(Place place, PyObject *object) {
    if (!place.inner) return !PyDict_Check(place.container) || place.slot % 2 || is_plain_key(object, 2);
    hashfunc hash = Py_TYPE(object)->tp_hash;
    int is_ours = is_python_class(Py_TYPE(object)) && (hash == PyBaseObject_Type.tp_hash || hash == hash_of_original);
    return PyList_Check(owner_of(place)) || hash == PyObject_HashNotImplemented || is_ours || is_plain_key(object, 2);
}

/* ---- The index ---- */

/* An entry has 8 bits of its object's hash, 32 that number the slot among all the holders', and 24 for `inner`. */
typedef struct { uint64_t size, holders, words[]; /* The holders' first numbers, and then the entries. */ } Index;

/* A tuple of containers, and their index if there is one. */
typedef struct { PyObject *holders; const Index *index; } SlotIndex;

static SlotIndex slot_index;

static int has_groups(PyObject *container) {
    PyObject *item = item_at(container, count_slots(container) - 1);
    return item && is_sequence(item) && Py_SIZE(item) < MOST_INNER;
}

/* How many slots a group has that are known only through its container. One that is `indexed` itself has none. */
static Py_ssize_t count_group(PyObject *item, const Map *indexed) {
    return item && is_sequence(item) && !map_get(indexed, item) ? Py_MIN(Py_SIZE(item), MOST_INNER - 1) : 0;
}

typedef int Visit(void *context, PyObject *item, uint64_t slot, uint64_t inner);

/* Call `visit` for each slot, until it returns true. Lists and tuples directly inside count too, as groups. */
static inline int any_slot(PyObject *container, const Map *indexed, Visit *visit, void *context) {
    int grouped = has_groups(container);
    Slots slots = slots_of(container);
    for (size_t slot = 0, count = count_slots(container); slot < count; slot++) {
        if (grouped && slot + 32 < count) {
            PyObject *soon = SLOT(slots, slot + 16);
            __builtin_prefetch(SLOT(slots, slot + 32));
            if (soon && PyList_CheckExact(soon)) __builtin_prefetch(((PyListObject *)soon)->ob_item);
        }
        PyObject *item = SLOT(slots, slot);
        if (item && visit(context, item, slot, 0)) return 1;
        for (Py_ssize_t i = 0, length = grouped ? count_group(item, indexed) : 0; i < length; i++) {
            PyObject *member = PySequence_Fast_ITEMS(item)[i];
            if (member && visit(context, member, slot, i + 1)) return 1;
        }
    }
    return 0;
}

static int is_wanted(void *wanted, PyObject *item, uint64_t slot, uint64_t inner) { return map_get(wanted, item); }

static int has_few_holders(PyObject *object) { return Py_REFCNT(object) > 1 && Py_REFCNT(object) <= MOST_HOLDERS; }

/* Past the first tens of thousands, one object in 128 stands for the rest. The choice follows no pattern. */
typedef struct { uint64_t seen, entries; } Count;

static int count_entry(void *context, PyObject *item, uint64_t slot, uint64_t inner) {
    Count *count = context;
    if (++count->seen < 32768) count->entries += has_few_holders(item);
    else if (count->seen * 0x9E3779B97F4A7C15ULL >> 57 == 0) count->entries += 128 * has_few_holders(item);
    return 0;
}

static Map set_of(PyObject *holders) {
    Map set = {NULL, 0, 0};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(holders); i++) map_set(&set, PyTuple_GET_ITEM(holders, i), 1);
    return set;
}

static uint64_t count_buckets(PyObject *holders) {
    Map indexed = set_of(holders);
    Count count = {0, 0};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(holders); i++)
        any_slot(PyTuple_GET_ITEM(holders, i), &indexed, count_entry, &count);
    PyMem_RawFree(indexed.entries);
    return count.entries + count.entries / 2 + 1024;
}

static uint64_t first_bucket(const Index *index, uint64_t hash) { return (hash >> 32) * index->size >> 32; }

/* Each entry waits while its object and its bucket are fetched into the processor's cache. */
typedef struct { PyObject *object; uint64_t entry, bucket; } Waiting;
typedef struct { Index *index; uint64_t first, turn, filled; Waiting waiting[32]; } Filling;

static void queue_entry(Filling *filling, Waiting new) {
    Index *index = filling->index;
    Waiting *due = &filling->waiting[filling->turn++ % 32];
    uint64_t *entries = index->words + index->holders, bucket = due->bucket;
    /* If the count was far too low, the rest are left out, and so passed by reference. */
    if (due->object && has_few_holders(due->object) && filling->filled++ < index->size / 8 * 7) {
        while (entries[bucket]) bucket = bucket + 1 < index->size ? bucket + 1 : 0;
        entries[bucket] = due->entry;
    }
    *due = new;
    __builtin_prefetch(new.object), __builtin_prefetch(&entries[new.bucket], 1);
}

static int add_entry(void *context, PyObject *item, uint64_t slot, uint64_t inner) {
    Filling *filling = context;
    uint64_t hash = scatter(item), entry = hash << 56 | (filling->first + slot) << 24 | inner;
    queue_entry(filling, (Waiting){item, entry, first_bucket(filling->index, hash)});
    return 0;
}

static size_t bytes_of_index(uint64_t holders, uint64_t size) { return sizeof(Index) + (holders + size) * 8; }

static void free_index(PyObject *capsule) {
    Index *index = PyCapsule_GetPointer(capsule, "index");
    munmap(index, bytes_of_index(index->holders, index->size));
}

/* As a capsule, or None if it would be too large. */
static PyObject *make_index(PyObject *holders, uint64_t size) {
    uint64_t slots = 1, length = PyTuple_GET_SIZE(holders);
    for (uint64_t i = 0; i < length; i++) slots += count_slots(PyTuple_GET_ITEM(holders, i));
    if (slots > UINT32_MAX || size > UINT32_MAX) Py_RETURN_NONE;
    size_t bytes = bytes_of_index(length, size);
    Index *index = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (index == MAP_FAILED) Py_RETURN_NONE;
    madvise(index, bytes, MADV_HUGEPAGE); /* It is read at random, and never written after the fork. */
    Filling filling = {.index = index, .first = 1};
    Map indexed = set_of(holders);
    index->size = size, index->holders = length;
    for (uint64_t i = 0; i < length; i++) {
        index->words[i] = filling.first;
        any_slot(PyTuple_GET_ITEM(holders, i), &indexed, add_entry, &filling);
        filling.first += count_slots(PyTuple_GET_ITEM(holders, i));
    }
    for (int i = 0; i < 32; i++) queue_entry(&filling, (Waiting){NULL, 0, 0});
    PyMem_RawFree(indexed.entries);
    PyObject *capsule = PyCapsule_New(index, "index", free_index);
    if (!capsule) munmap(index, bytes);
    return capsule;
}

typedef struct { Place places[MOST_HOLDERS]; PyObject **slots[MOST_HOLDERS]; int count; } Found;

static void add_found(Found *found, Place place, PyObject *object) {
    PyObject **slot = resolve(place);
    if (!slot || *slot != object || found->count == MOST_HOLDERS || !is_replaceable(place, object)) return;
    for (int i = 0; i < found->count; i++) {
        if (found->slots[i] != slot) continue;
        if (!place.inner) found->places[i] = place;
        return;
    }
    found->places[found->count] = place, found->slots[found->count++] = slot;
}

static void prefetch_bucket(PyObject *object) {
    const Index *index = slot_index.index;
    if (index) __builtin_prefetch(index->words + index->holders + first_bucket(index, scatter(object)));
}

/* Add the slots that hold an object, each once. Without `found`, only fetch them into the processor's cache. */
static void find_slots(PyObject *object, Found *found) {
    const Index *index = slot_index.index;
    if (!index) return;
    const uint64_t hash = scatter(object), *entries = index->words + index->holders;
    for (uint64_t bucket = first_bucket(index, hash), entry; (entry = entries[bucket]);) {
        if (entry >> 56 == (hash & 255)) {
            uint64_t number = (uint32_t)(entry >> 24), low = 0;
            for (uint64_t count = index->holders; count > 1; count -= count / 2)
                low += index->words[low + count / 2] <= number ? count / 2 : 0;
            Place place = {PyTuple_GET_ITEM(slot_index.holders, low), number - index->words[low], entry % MOST_INNER};
            if (found) add_found(found, place, object);
            else __builtin_prefetch(resolve(place));
        }
        bucket = bucket + 1 < index->size ? bucket + 1 : 0;
    }
}

/* ---- Giving back the pages of slots ----
 *
 * Putting a copy in a slot copies the slot's page. So a worker maps the slots of a very large container privately onto
 * a file that has their contents, and drops its own copy of a page once it equals the file's again.
 */

typedef struct { PyObject *container; char *start, *stop; const char *contents; } Mirror;

static VECTOR(Mirror) mirrors;
static VECTOR(char *) written_pages;

/* The whole pages that a container's slots fill. */
static Mirror pages_of(PyObject *container) {
    Py_ssize_t count = count_slots(container);
    if (!count) return (Mirror){container, NULL, NULL, NULL};
    uintptr_t start = ((uintptr_t)slot_of(container, 0) + PAGE - 1) / PAGE * PAGE;
    uintptr_t stop = Py_MAX((uintptr_t)slot_of(container, count - 1) / PAGE * PAGE, start);
    return (Mirror){container, (char *)start, (char *)stop, NULL};
}

/* Once the container frees them, the pages go to its allocator. Any but glibc's expects MADV_DONTNEED to zero. */
static int allocator_takes_any_pages(void) {
    const char *setting = getenv("PYTHONMALLOC");
    return dlsym(RTLD_DEFAULT, "malloc") == dlsym(RTLD_DEFAULT, "__libc_malloc") &&
           !(setting && strstr(setting, "mimalloc"));
}

/* Returns whether the slots are now mapped onto the file. They aren't if they have changed since it was written. */
static int map_onto(const Mirror *mirror, int file) {
    size_t size = mirror->stop - mirror->start;
    int protection = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_FIXED;
    if (memcmp(mirror->start, mirror->contents, size)) return 0;
    if (mmap(mirror->start, size, protection, flags, file, 0) != MAP_FAILED) return 1;
    /* A call that fails may have unmapped what was there. If this one does too, the loader replaces the worker. */
    if (mmap(mirror->start, size, protection, flags | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) _exit(ENOMEM);
    memcpy(mirror->start, mirror->contents, size);
    return 0;
}

static void drop_if_equal(Mirror *mirror, char *page) {
    const char *contents = mirror->contents + (page - mirror->start);
    if (memcmp(page, contents, PAGE) || madvise(page, PAGE, MADV_DONTNEED) || !memcmp(page, contents, PAGE)) return;
    memcpy(page, contents, PAGE); /* The container has got other memory at the same address. */
    mirror->stop = mirror->start;
}

static void note_written(PyObject **slot) {
    for (Mirror *mirror = mirrors.items; mirror < mirrors.items + mirrors.count; mirror++)
        if (mirror->start <= (char *)slot && (char *)slot < mirror->stop)
            PUSH(written_pages, (char *)((uintptr_t)slot / PAGE * PAGE));
}

static void give_back_slots(void) {
    if (written_pages.count < MOST_WRITTEN_PAGES) return;
    for (Mirror *mirror = mirrors.items; mirror < mirrors.items + mirrors.count; mirror++) {
        Mirror now = pages_of(mirror->container);
        if (now.start != mirror->start || now.stop < mirror->stop) mirror->stop = mirror->start; /* It was resized. */
        for (char **page = written_pages.items; page < written_pages.items + written_pages.count; page++)
            if (mirror->start <= *page && *page < mirror->stop && (page == written_pages.items || *page != page[-1]))
                drop_if_equal(mirror, *page);
    }
    written_pages.count = 0;
}
