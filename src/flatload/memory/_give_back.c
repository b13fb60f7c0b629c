/* Giving back the pages that a forked worker has copied but not changed. mirror.py decides where and when.
 *
 * The mirror is a sparse file that all workers share, in which a chunk of the heap lies at its own address. A worker
 * maps a chunk onto it privately, keeping each page that differs. From then on, dropping a private page that equals
 * the mirror's changes nothing that the program can see.
 *
 * Hazards:
 * - Nothing may write to a page between its comparison and its dropping. So this does nothing in a process with a
 *   second thread or asynchronous I/O, blocks signals, and leaves its stack and thread-local storage alone.
 * - A chunk of the mirror must never change once anyone has mapped it. The first worker to claim it writes it, once.
 * - The program may unmap a chunk and use the address for something else. So what is mapped where is read from the
 *   kernel here, while no Python code can run.
 * - MADV_DONTNEED on a mirrored page gives the mirror's bytes, and not zeros. jemalloc and others rely on the zeros,
 *   so only Python's own pools and the brk heap are mirrored.
 */
#define _GNU_SOURCE 1
#include <Python.h>
#ifdef Py_GIL_DISABLED
#error "This knows pymalloc's heap, which a free-threaded Python doesn't have. Importing it would turn the GIL on."
#endif
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define PAGE 4096UL
#define CHUNK (64 * PAGE)
#define POOL (4 * PAGE)
#define SCRATCH (66 * CHUNK)  /* Two chunks, and room for the text of /proc/self/maps. */
#define MOST_MAPPINGS 30000 /* Linux allows 65,530, and a MAP_FIXED that fails may lose what was there. */
#define PRESENT (1ULL << 63)
#define NOT_ANONYMOUS (1ULL << 61)

enum { EMPTY, CLAIMED, WRITTEN };

typedef struct {
    int mirror, pagemap;
    const uint64_t *chunks; /* Their addresses, in order. */
    const uint8_t *wanted;  /* Which of them this worker would write to the mirror. */
    uint8_t *states;        /* Shared between the workers. */
    Py_ssize_t count, next;
    char *scratch;
    long dropped, mappings;
} Pass;

/* It reads memory that may be anyone's. */
__attribute__((no_sanitize_address)) static int is_pool(const char *start) {
    const struct { void *links[4]; unsigned arena, size_class, next_offset, last_offset; } *header = (const void *)start;
    return header->size_class < 32 && header->last_offset == POOL - 16 * (header->size_class + 1);
}

/* Whether a chunk consists of pymalloc's pools, by their headers. One may be missing, where two arenas meet. */
static int holds_pools(const char *chunk) {
    unsigned missing = 0;
    for (size_t offset = 0; offset < CHUNK; offset += POOL) missing += !is_pool(chunk + offset);
    return missing <= 1;
}

static void map_onto_mirror(Pass *pass, char *start, size_t size) {
    char *theirs = pass->scratch, *ours = pass->scratch + CHUNK;
    if (!size || pread(pass->mirror, theirs, size, (off_t)start) != (ssize_t)size) return;
    memcpy(ours, start, size);
    if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, pass->mirror, (off_t)start) == MAP_FAILED) {
        if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
            _exit(ENOMEM); /* The loader replaces this worker. */
        memset(theirs, 0, size);
    }
    for (size_t offset = 0; offset < size; offset += PAGE)
        if (memcmp(ours + offset, theirs + offset, PAGE)) memcpy(start + offset, ours + offset, PAGE);
    pass->mappings += 2;
}

static int is_near(uintptr_t chunk, const void *address, uintptr_t margin) {
    return (uintptr_t)address + margin >= chunk && (uintptr_t)address < chunk + CHUNK + margin;
}

static void mirror_chunks(Pass *pass, uintptr_t start, uintptr_t stop, int is_heap) {
    for (; pass->next < pass->count && pass->chunks[pass->next] + CHUNK <= stop; pass->next++) {
        uintptr_t address = pass->chunks[pass->next];
        uint8_t *state = &pass->states[pass->next], seen = __atomic_load_n(state, __ATOMIC_ACQUIRE);
        if (address < start || !(seen == WRITTEN || (seen == EMPTY && pass->wanted[pass->next]))) continue;
        if (pass->mappings > MOST_MAPPINGS || is_near(address, &seen, CHUNK) || is_near(address, &errno, CHUNK)) continue;
        if (address + CHUNK > (uintptr_t)pass->scratch && address < (uintptr_t)pass->scratch + SCRATCH) continue;
        if (!is_heap && !holds_pools((char *)address)) continue;
        if (seen == EMPTY) {
            if (!__atomic_compare_exchange_n(state, &seen, CLAIMED, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) continue;
            if (pwrite(pass->mirror, (char *)address, CHUNK, (off_t)address) != CHUNK) continue;
            __atomic_store_n(state, WRITTEN, __ATOMIC_RELEASE);
        }
        size_t gap = 0; /* What lies between two arenas may be another allocator's. */
        while (gap < CHUNK && (is_heap || is_pool((char *)address + gap))) gap += POOL;
        map_onto_mirror(pass, (char *)address, gap);
        if (gap < CHUNK) map_onto_mirror(pass, (char *)address + gap + POOL, CHUNK - gap - POOL);
    }
}

static void drop_unchanged(Pass *pass, uintptr_t start, uintptr_t stop) {
    uint64_t *entries = (uint64_t *)(pass->scratch + CHUNK);
    while (start < stop) {
        size_t pages = Py_MIN((stop - start) / PAGE, CHUNK / sizeof *entries), size = pages * sizeof *entries;
        if (pread(pass->pagemap, entries, size, start / PAGE * sizeof *entries) != (ssize_t)size) return;
        for (size_t i = 0; i < pages; i++, start += PAGE) {
            if ((entries[i] & (PRESENT | NOT_ANONYMOUS)) != PRESENT) continue;
            if (pread(pass->mirror, pass->scratch, PAGE, start) == PAGE && !memcmp(pass->scratch, (char *)start, PAGE))
                pass->dropped += !madvise((char *)start, PAGE, MADV_DONTNEED);
        }
    }
}

/* `line` is one of /proc/self/maps. */
static void visit(Pass *pass, const struct stat *mirror, const char *line) {
    unsigned long start, stop, offset, inode;
    unsigned device_major, device_minor;
    int name = 0;
    if (sscanf(line, "%lx-%lx rw-p %lx %x:%x %lu %n", &start, &stop, &offset, &device_major, &device_minor, &inode, &name) < 6)
        return;
    if (inode == mirror->st_ino && makedev(device_major, device_minor) == mirror->st_dev && offset == start)
        drop_unchanged(pass, start, stop);
    else if (!inode && (!line[name] || !strcmp(line + name, "[heap]") || !strcmp(line + name, "[anon:cpython:pymalloc]")))
        mirror_chunks(pass, start, stop, !strcmp(line + name, "[heap]"));
}

/* Reads the whole list before it changes anything, and calls no allocator until it has finished with it. */
static void visit_mappings(Pass *pass, char *text, size_t room) {
    struct stat mirror;
    size_t size = 0;
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (ssize_t count; maps >= 0 && (count = read(maps, text + size, room - 1 - size)) > 0;) size += count;
    if (maps >= 0) close(maps);
    if (size == room - 1 || fstat(pass->mirror, &mirror)) return;
    if (strstr(text, "[aio]") || strstr(text, "[io_uring]")) return;
    for (size_t i = 0; i < size; i++) pass->mappings += text[i] == '\n';
    for (char *line = text, *end; (end = memchr(line, '\n', text + size - line)); line = end + 1) {
        *end = 0;
        visit(pass, &mirror, line);
    }
}

static int is_only_thread(void) {
    struct stat tasks;
    return !stat("/proc/self/task", &tasks) && tasks.st_nlink == 3; /* Two links, and one for each thread. */
}

static PyObject *give_back(PyObject *module, PyObject *arguments) {
    Pass pass = {.dropped = -1};
    Py_buffer chunks, wanted, states;
    if (!PyArg_ParseTuple(arguments, "iiy*y*w*", &pass.mirror, &pass.pagemap, &chunks, &wanted, &states)) return NULL;
    pass.chunks = chunks.buf, pass.wanted = wanted.buf, pass.states = states.buf;
    pass.count = Py_MIN(chunks.len / 8, Py_MIN(wanted.len, states.len));

    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    pass.scratch = mmap(NULL, SCRATCH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pass.scratch != MAP_FAILED) {
        if (sysconf(_SC_PAGESIZE) == PAGE && is_only_thread()) {
            pass.dropped = 0;
            visit_mappings(&pass, pass.scratch + 2 * CHUNK, SCRATCH - 2 * CHUNK);
        }
        munmap(pass.scratch, SCRATCH);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    PyBuffer_Release(&chunks);
    PyBuffer_Release(&wanted);
    PyBuffer_Release(&states);
    return PyLong_FromLong(pass.dropped);
}

static PyMethodDef functions[] = {{"give_back", give_back, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_give_back", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__give_back(void) { return PyModule_Create(&definition); }
