/* A growing array and a table keyed by address. Neither touches an object, and both are guarded by the GIL. */

static int out_of_memory; /* Set when either can't grow. Whoever relies on one being whole checks this, and gives up. */

#define VECTOR(type) struct { type *items; Py_ssize_t count, room; }
#define PUSH(vector, ...)                                                                                   \
    ((vector).count < (vector).room || grow(&(vector).items, &(vector).room, sizeof *(vector).items)        \
         ? (void)((vector).items[(vector).count++] = __VA_ARGS__) : (void)0)

typedef VECTOR(PyObject *) Objects;

static int grow(void *pointer, Py_ssize_t *room, size_t size) {
    void *items;
    memcpy(&items, pointer, sizeof items);
    if (!(items = PyMem_RawRealloc(items, (2 * *room + 64) * size))) return out_of_memory = 1, 0;
    memcpy(pointer, &items, sizeof items);
    *room = 2 * *room + 64;
    return 1;
}

static void extend(Objects *objects, PyObject **items, Py_ssize_t count) {
    while (objects->count + count > objects->room)
        if (objects->count + count > INT_MAX / 2 || !grow(&objects->items, &objects->room, sizeof *items))
            return (void)(out_of_memory = 1);
    if (count) memcpy(objects->items + objects->count, items, count * sizeof *items);
    objects->count += count;
}

typedef struct { const void *key; intptr_t value; } Entry;
typedef struct { Entry *entries; size_t size, count; } Map;

static uint64_t scatter(const void *address) {
    uint64_t bits = ((uintptr_t)address >> 4) * 0x9E3779B97F4A7C15ULL;
    return bits ^ bits >> 29;
}

static Entry *probe(const Map *map, const void *key) {
    size_t i = scatter(key) & (map->size - 1);
    while (map->entries[i].key && map->entries[i].key != key) i = (i + 1) & (map->size - 1);
    return &map->entries[i];
}

/* 0 if the key is missing. */
static intptr_t map_get(const Map *map, const void *key) { return map->count ? probe(map, key)->value : 0; }

static void map_set(Map *map, const void *key, intptr_t value) {
    if (2 * map->count >= map->size) {
        Map larger = {NULL, map->size ? 2 * map->size : 32, map->count};
        if (!(larger.entries = PyMem_RawCalloc(larger.size, sizeof(Entry)))) return (void)(out_of_memory = 1);
        for (size_t i = 0; i < map->size; i++)
            if (map->entries[i].key) *probe(&larger, map->entries[i].key) = map->entries[i];
        PyMem_RawFree(map->entries);
        *map = larger;
    }
    Entry *entry = probe(map, key);
    map->count += !entry->key;
    *entry = (Entry){key, value};
}

/* Remove a key if it has this value. The entries after it move up, so that each can still be found. */
static void map_remove(Map *map, const void *key, intptr_t value) {
    if (!key || map_get(map, key) != value) return;
    size_t mask = map->size - 1, hole = probe(map, key) - map->entries;
    for (size_t i = (hole + 1) & mask; map->entries[i].key; i = (i + 1) & mask)
        if (((i - scatter(map->entries[i].key)) & mask) >= ((i - hole) & mask))
            map->entries[hole] = map->entries[i], hole = i;
    map->entries[hole] = (Entry){NULL, 0};
    map->count--;
}

static void map_clear(Map *map) {
    if (map->size > 32 + 16 * map->count) PyMem_RawFree(map->entries), *map = (Map){NULL, 0, 0};
    if (map->count) memset(map->entries, 0, map->size * sizeof(Entry));
    map->count = 0;
}
