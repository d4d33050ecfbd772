//! Tells Valgrind's memcheck which parts of recycled memory are in use.
//!
//! To memcheck, an arena or a scratch space is one allocation, so an overrun inside it would go
//! unseen. Outside Valgrind a request is a few instructions that do nothing.

/// Request numbers from `valgrind/memcheck.h`.
const MAKE_MEM_NOACCESS: usize = 0x4d43_0000;
const MAKE_MEM_UNDEFINED: usize = 0x4d43_0001;

/// Memcheck will report any access to these floats.
#[inline]
pub fn mark_unused(start: *const f32, len: usize) {
    request(MAKE_MEM_NOACCESS, start, len);
}

/// Memcheck will allow access to these floats, and report a decision that depends on one that was not written.
#[inline]
pub fn mark_unwritten(start: *const f32, len: usize) {
    request(MAKE_MEM_UNDEFINED, start, len);
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[inline]
fn request(number: usize, start: *const f32, len: usize) {
    let arguments = [number, start.addr(), len.saturating_mul(size_of::<f32>()), 0, 0, 0];
    // SAFETY: this is the sequence from `valgrind/valgrind.h`. It rotates `rdi` by 128 bits and exchanges
    // `rbx` with itself, which changes neither. Valgrind reads `arguments` and writes only `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3",
            "rol rdi, 13",
            "rol rdi, 61",
            "rol rdi, 51",
            "xchg rbx, rbx",
            in("rax") arguments.as_ptr(),
            inout("rdx") 0usize => _,
            options(nostack),
        );
    }
}

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
fn request(_: usize, _: *const f32, _: usize) {}
