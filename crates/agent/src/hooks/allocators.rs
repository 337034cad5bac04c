//! Allocators' own entry points. Only the image of the matching [`crate::Flavour`] exports them.

use super::shortcut::block_hooks;

block_hooks! {
    "mallocx"(size, _, _) => allocate(size);
    "rallocx"(block, size, _) => reallocate(block, size);
    "dallocx"(block, _, _) => release(block);
    "sdallocx"(block, _, _) => release(block);
}

block_hooks! {
    "mi_malloc"(size, _, _) => allocate(size);
    "mi_zalloc"(size, _, _) => allocate(size);
    "mi_malloc_small"(size, _, _) => allocate(size);
    "mi_zalloc_small"(size, _, _) => allocate(size);
    "mi_calloc"(count, size, _) => allocate(count.saturating_mul(size));
    "mi_mallocn"(count, size, _) => allocate(count.saturating_mul(size));
    "mi_malloc_aligned"(size, _, _) => allocate(size);
    "mi_zalloc_aligned"(size, _, _) => allocate(size);
    "mi_calloc_aligned"(count, size, _) => allocate(count.saturating_mul(size));
    "mi_realloc"(block, size, _) => reallocate(block, size);
    "mi_rezalloc"(block, size, _) => reallocate(block, size);
    "mi_reallocn"(block, count, size) => reallocate(block, count.saturating_mul(size));
    "mi_realloc_aligned"(block, size, _) => reallocate(block, size);
    "mi_free"(block, _, _) => release(block);
    "mi_free_size"(block, _, _) => release(block);
    "mi_free_aligned"(block, _, _) => release(block);
    "mi_free_size_aligned"(block, _, _) => release(block);
}

block_hooks! {
    "tc_malloc"(size, _, _) => allocate(size);
    "tc_malloc_skip_new_handler"(size, _, _) => allocate(size);
    "tc_calloc"(count, size, _) => allocate(count.saturating_mul(size));
    "tc_memalign"(_, size, _) => allocate(size);
    "tc_posix_memalign"(place, _, size) => allocate_into(place, size);
    "tc_valloc"(size, _, _) => allocate(size);
    "tc_new"(size, _, _) => allocate(size);
    "tc_newarray"(size, _, _) => allocate(size);
    "tc_realloc"(block, size, _) => reallocate(block, size);
    "tc_free"(block, _, _) => release(block);
    "tc_free_sized"(block, _, _) => release(block);
    "tc_delete"(block, _, _) => release(block);
    "tc_deletearray"(block, _, _) => release(block);
}
