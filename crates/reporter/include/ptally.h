/* ptally.h: lets a C or C++ program tell ptally whose its memory is. MIT licence.
 *
 * Copy this file into your project; there is nothing to link. Unless the program runs under
 * `ptally record`, every function here tests one pointer and returns. With PTALLY_DISABLE
 * defined, and on systems other than Linux, they compile to nothing.
 *
 * Paths look like "js/realm(a.example)/self-hosted". Write \ for a slash within a name.
 * All text is UTF-8 and is copied. Every function may be called from any thread.
 */
#ifndef PTALLY_H
#define PTALLY_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An owner of memory. 0 is none. Equal paths give equal owners, and none needs freeing. */
typedef uint64_t ptally_owner;
/* An allocator of the program's own. */
typedef uintptr_t ptally_heap;
/* A registered reporter. 0 is none. */
typedef uintptr_t ptally_reporter;
/* What a running reporter reports to. */
typedef uintptr_t ptally_sink;
typedef void (*ptally_reporter_fn)(ptally_sink sink, void *context);

typedef enum ptally_kind { PTALLY_NON_HEAP = 0, PTALLY_HEAP = 1 } ptally_kind;

typedef enum ptally_thread {
    /* The reporter runs on the thread at the safe point, which it holds if it hangs. */
    PTALLY_CALLING_THREAD = 0,
    /* The reporter does its own locking. It runs on a new thread while the one at the safe point
     * waits, for two seconds at most. */
    PTALLY_ANY_THREAD = 1
} ptally_thread;

/* The agent's entry points. They are null in a program that runs without it. */
#if defined(__linux__) && defined(__GNUC__) && defined(__LP64__) && !defined(PTALLY_DISABLE)
#define PTALLY_WEAK_ __attribute__((weak, visibility("default")))
#if defined(__x86_64__) && !defined(__PIC__)
/* The linker would fix a plain weak reference at null here, but leaves one in the GOT open. */
#define PTALLY_FIND_(name)                                                                         \
    __extension__({                                                                                \
        __typeof__(&name) found_;                                                                  \
        __asm__(".weak " #name "\n\t{movq " #name "@GOTPCREL(%%rip), %0"                           \
                "|mov %0, qword ptr [rip + " #name "@GOTPCREL]}"                                   \
                : "=r"(found_));                                                                   \
        found_;                                                                                    \
    })
#else
#define PTALLY_FIND_(name) (&name)
#endif
#define PTALLY_CALL_(name, arguments)                                                              \
    (__builtin_expect(PTALLY_FIND_(name) != 0, 0) ? PTALLY_FIND_(name) arguments : 0)
#define PTALLY_INLINE_ static __inline__ __attribute__((always_inline, unused))
#else
#define PTALLY_WEAK_
#define PTALLY_CALL_(name, arguments) ((void)sizeof(name arguments), 0)
#define PTALLY_INLINE_ static inline
#endif

PTALLY_WEAK_ uint64_t ptally_v1_owner(const char *, size_t);
PTALLY_WEAK_ uint64_t ptally_v1_enter(uint64_t);
PTALLY_WEAK_ int ptally_v1_range(uint64_t, const void *, size_t, const char *, size_t);
PTALLY_WEAK_ uintptr_t ptally_v1_heap(const char *, size_t, size_t);
PTALLY_WEAK_ int ptally_v1_allocated(uintptr_t, uintptr_t, size_t);
PTALLY_WEAK_ int ptally_v1_freed(uintptr_t, uintptr_t);
PTALLY_WEAK_ int ptally_v1_cleared(uintptr_t, uintptr_t, size_t);
PTALLY_WEAK_ uintptr_t ptally_v1_add(const char *, size_t, ptally_reporter_fn, void *, size_t);
PTALLY_WEAK_ uintptr_t ptally_v1_remove(uintptr_t);
PTALLY_WEAK_ int ptally_v1_safe_point(size_t);
PTALLY_WEAK_ int ptally_v1_report(uintptr_t, const char *, size_t, size_t, size_t, const char *,
                                  size_t);
PTALLY_WEAK_ int ptally_v1_claim(uintptr_t, uintptr_t, size_t);

PTALLY_INLINE_ size_t ptally_length_(const char *text) { return text ? strlen(text) : 0; }

/* Scopes */

/* The owner with this path. Keep it: this call sends the path to ptally, and entering does not. */
PTALLY_INLINE_ ptally_owner ptally_owner_named(const char *path) {
    return PTALLY_CALL_(ptally_v1_owner, (path, ptally_length_(path)));
}

/* What this thread allocates or maps from now on belongs to `owner`, until any thread frees it.
 * Returns what ptally_scope_leave() needs. Scopes nest, and the innermost counts. */
PTALLY_INLINE_ ptally_owner ptally_scope_enter(ptally_owner owner) {
    return PTALLY_CALL_(ptally_v1_enter, (owner));
}

PTALLY_INLINE_ void ptally_scope_leave(ptally_owner outer) { (void)ptally_scope_enter(outer); }

/* The same owner, for scopes that take heap blocks and leave mappings to a reporter. */
PTALLY_INLINE_ ptally_owner ptally_heap_only(ptally_owner owner) { return owner | 1ull << 62; }

/* Named ranges */

/* Gives a part of a mapping or block to `owner`, in place of any earlier named range there. Code
 * in it is called `name` in heap stacks; that may be null. */
PTALLY_INLINE_ void ptally_range_name(const void *start, size_t size, ptally_owner owner,
                                      const char *name) {
    (void)PTALLY_CALL_(ptally_v1_range, (owner, start, size, name, ptally_length_(name)));
}

/* Ends the named ranges there. munmap() does so too; free() does not. */
PTALLY_INLINE_ void ptally_range_forget(const void *start, size_t size) {
    ptally_range_name(start, size, 0, NULL);
}

/* Custom allocators */

/* An allocator that cuts its blocks from mappings or larger blocks: an arena, a slab. */
PTALLY_INLINE_ ptally_heap ptally_pool_named(const char *name) {
    return PTALLY_CALL_(ptally_v1_heap, (name, ptally_length_(name), 1));
}

/* A general allocator that is built into the program. Its blocks become the ledger's heap. */
PTALLY_INLINE_ ptally_heap ptally_heap_named(const char *name) {
    return PTALLY_CALL_(ptally_v1_heap, (name, ptally_length_(name), 0));
}

/* Call it once the block is taken. It gets the caller's stack and the thread's owner. */
PTALLY_INLINE_ void ptally_allocated(ptally_heap heap, const void *block, size_t size) {
    (void)PTALLY_CALL_(ptally_v1_allocated, (heap, (uintptr_t)block, size));
#ifdef __GNUC__
    /* A tail call would take the caller off the stack. */
    __asm__ __volatile__("");
#endif
}

/* Call it before the block can be handed out again. */
PTALLY_INLINE_ void ptally_freed(ptally_heap heap, const void *block) {
    (void)PTALLY_CALL_(ptally_v1_freed, (heap, (uintptr_t)block));
}

/* Frees all of a pool's blocks in a range at once. */
PTALLY_INLINE_ void ptally_pool_cleared(ptally_heap pool, const void *start, size_t size) {
    (void)PTALLY_CALL_(ptally_v1_cleared, (pool, (uintptr_t)start, size));
}

/* Enter this owner while an allocator fetches its own memory. What it takes from malloc() is then
 * not counted beside the blocks cut from it, and what it maps goes to no caller's scope. */
#define PTALLY_ALLOCATOR_ITSELF 1

/* Reporters */

/* Has `report` called at safe points. Returns 0 without ptally, or beyond 1024 reporters. */
PTALLY_INLINE_ ptally_reporter ptally_reporter_add(const char *name, ptally_reporter_fn report,
                                                   void *context, ptally_thread thread) {
    return PTALLY_CALL_(ptally_v1_add, (name, ptally_length_(name), report, context, thread));
}

/* Waits for the reporter if it is running. Returns 0 if it hangs: its context must then stay. */
PTALLY_INLINE_ int ptally_reporter_remove(ptally_reporter reporter) {
    return reporter == 0 || PTALLY_CALL_(ptally_v1_remove, (reporter)) != 0;
}

/* Runs the reporters if ptally wants reports now. Cheap enough for every turn of an event loop.
 * Never call it from a signal handler. */
PTALLY_INLINE_ void ptally_safe_point(void) { (void)PTALLY_CALL_(ptally_v1_safe_point, (0)); }

/* Runs the reporters, and waits while ptally takes a ledger. */
PTALLY_INLINE_ void ptally_report_now(void) { (void)PTALLY_CALL_(ptally_v1_safe_point, (1)); }

/* In a reporter: `amount` bytes belong to `path`. Equal paths add up. */
PTALLY_INLINE_ void ptally_report(ptally_sink sink, const char *path, ptally_kind kind,
                                  size_t amount, const char *description) {
    (void)PTALLY_CALL_(ptally_v1_report, (sink, path, ptally_length_(path), kind, amount,
                                          description, ptally_length_(description)));
}

/* In a reporter: a report that follows counts this heap block as `size` bytes. Returns `size`.
 * Claims keep a block from counting for a scope as well, and show what no reporter counts. */
PTALLY_INLINE_ size_t ptally_claim(ptally_sink sink, const void *block, size_t size) {
    (void)PTALLY_CALL_(ptally_v1_claim, (sink, (uintptr_t)block, size));
    return size;
}

#ifdef __cplusplus
}

namespace ptally {

/* A scope that ends with its block. */
class Scope {
  public:
    explicit Scope(ptally_owner owner) : outer_(ptally_scope_enter(owner)) {}
    ~Scope() { ptally_scope_leave(outer_); }
    Scope(const Scope &) = delete;
    Scope &operator=(const Scope &) = delete;

  private:
    ptally_owner outer_;
};

} // namespace ptally
#endif

#endif
