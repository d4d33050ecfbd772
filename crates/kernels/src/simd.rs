//! Run-time choice of vector instructions, and the few primitives `pulp` lacks.

use std::sync::LazyLock;

use pulp::{Arch, Simd};

/// The best instruction set present. `DAWNWATCH_SIMD` lowers it, so one machine can test them all.
pub static ARCH: LazyLock<Arch> = LazyLock::new(|| match std::env::var("DAWNWATCH_SIMD").as_deref() {
    Ok("scalar") => Arch::Scalar,
    #[cfg(target_arch = "x86_64")]
    Ok("avx2") => pulp::x86::V3::try_new().map_or(Arch::Scalar, Arch::V3),
    _ => Arch::new(),
});

/// Evaluates `$body` with `$simd` bound to the instruction set, compiled once for each.
/// Whatever it calls must be `#[inline(always)]`, or it is compiled without vector instructions.
macro_rules! vectorized {
    (|$simd:pat_param| $body:expr) => {
        match *$crate::simd::ARCH {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4(token) => vectorized!(@with token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3(token) => vectorized!(@with token, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon(token) => vectorized!(@with token, $simd, $body),
            _ => vectorized!(@with pulp::Scalar::new(), $simd, $body),
        }
    };
    (@with $token:expr, $simd:pat_param, $body:expr) => {{
        let token = $token;
        pulp::Simd::vectorize(
            token,
            $crate::simd::once(
                #[inline(always)]
                || {
                    let $simd = token;
                    $body
                },
            ),
        )
    }};
}

/// A loop of at most eight turns that is sure to be unrolled, so that arrays which it indexes stay in registers.
macro_rules! unrolled {
    (for $index:ident in 0..$count:ident $body:block) => {{
        const { assert!($count <= 8) };
        unrolled!(@turns $index, $count, $body, 0 1 2 3 4 5 6 7);
    }};
    (@turns $index:ident, $count:ident, $body:block, $($turn:literal)*) => {
        $(if const { $turn < $count } {
            let $index = std::convert::identity($turn);
            $body
        })*
    };
}

/// Makes a closure `FnOnce` only. Any other is called through a shim that does not have its
/// `#[inline(always)]`, and a large one then loses its vector instructions.
#[inline(always)]
pub fn once<T, F: FnOnce() -> T>(closure: F) -> F {
    closure
}

/// The name of the instruction set in use.
pub fn instruction_set() -> &'static str {
    match lanes() {
        16 => "AVX-512",
        8 => "AVX2",
        4 => "NEON",
        _ => "scalar",
    }
}

/// Floats in one vector.
pub fn lanes() -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::F32_LANES
    }
    vectorized!(|simd| of(simd))
}

pub fn has_32_registers() -> bool {
    fn of<S: Simd>(_: S) -> bool {
        S::REGISTER_COUNT >= 32
    }
    vectorized!(|simd| of(simd))
}

/// # Safety
/// A whole vector at `from` must be readable.
#[inline(always)]
pub unsafe fn load<S: Simd>(from: *const f32) -> S::f32s {
    // SAFETY: the caller's promise; any bits are valid floats.
    unsafe { from.cast::<S::f32s>().read_unaligned() }
}

/// # Safety
/// A whole vector at `to` must be writable, and no other thread may touch it.
#[inline(always)]
pub unsafe fn store<S: Simd>(to: *mut f32, value: S::f32s) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<S::f32s>().write_unaligned(value) }
}

/// A vector's worth of `values`, or all of them and then zeros.
#[inline(always)]
pub fn load_some<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    match S::as_simd_f32s(values).0.first() {
        Some(&vector) => vector,
        None => simd.partial_load_f32s(values),
    }
}

/// Stores as much of a vector as there is room for. A whole one avoids the mask, which is slow on some CPUs.
#[inline(always)]
pub fn store_some<S: Simd>(simd: S, to: &mut [f32], value: S::f32s) {
    match S::as_mut_simd_f32s(to) {
        ([vector, ..], _) => *vector = value,
        ([], rest) => simd.partial_store_f32s(rest, value),
    }
}

/// `copy_from_slice` without a call, which would cost more than a short copy.
#[inline(always)]
pub fn copy<S: Simd>(simd: S, to: &mut [f32], from: &[f32]) {
    let len = to.len();
    let from = &from[..len];
    if len < S::F32_LANES {
        return simd.partial_store_f32s(to, simd.partial_load_f32s(from));
    }
    let last = len - S::F32_LANES;
    let mut at = 0;
    // SAFETY: both slices have a whole vector at every offset up to `last`.
    unsafe {
        while at < last {
            store::<S>(to.as_mut_ptr().add(at), load::<S>(from.as_ptr().add(at)));
            // Or the compiler would turn the loop back into a call.
            at = opaque_number(at + S::F32_LANES);
        }
        // Overlapping is cheaper than a partial store.
        store::<S>(to.as_mut_ptr().add(last), load::<S>(from.as_ptr().add(last)));
    }
}

/// Hides a pointer's origin from the compiler, which would otherwise keep tables of addresses on the stack.
#[inline(always)]
pub fn opaque(pointer: *mut f32) -> *mut f32 {
    pointer.with_addr(opaque_number(pointer.addr()))
}

/// Returns its argument, which the compiler cannot tell.
#[inline(always)]
pub fn opaque_number(mut number: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: the template is only a comment, so no instruction runs.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}

/// Adds `from` to `to`, which is as long.
#[inline(always)]
pub fn add<S: Simd>(simd: S, to: &mut [f32], from: &[f32]) {
    let (to_vectors, to_rest) = S::as_mut_simd_f32s(to);
    let (from_vectors, from_rest) = S::as_simd_f32s(from);
    for (to, from) in to_vectors.iter_mut().zip(from_vectors) {
        *to = simd.add_f32s(*to, *from);
    }
    for (to, from) in to_rest.iter_mut().zip(from_rest) {
        *to += from;
    }
}

/// Adds each row of `rows` to `to`, which is as long as one.
#[inline(always)]
pub fn add_rows<S: Simd>(simd: S, to: &mut [f32], rows: &[f32]) {
    // Several rows at a time, or each addition would wait for the store of the one before.
    const AT_ONCE: usize = 8;
    let width = to.len();
    let mut groups = rows.chunks_exact(AT_ONCE * width);
    for group in &mut groups {
        for (index, to) in to.chunks_mut(S::F32_LANES).enumerate() {
            let mut sum = load_some(simd, &group[index * S::F32_LANES..][..to.len()]);
            for row in 1..AT_ONCE {
                sum = simd.add_f32s(sum, load_some(simd, &group[row * width + index * S::F32_LANES..][..to.len()]));
            }
            store_some(simd, to, simd.add_f32s(load_some(simd, to), sum));
        }
    }
    for row in groups.remainder().chunks(width) {
        add(simd, to, row);
    }
}

/// `to = left · right`, value by value. All three are as long.
#[inline(always)]
pub fn multiply<S: Simd>(simd: S, to: &mut [f32], left: &[f32], right: &[f32]) {
    let (to_vectors, to_rest) = S::as_mut_simd_f32s(to);
    let (left_vectors, left_rest) = S::as_simd_f32s(left);
    let (right_vectors, right_rest) = S::as_simd_f32s(right);
    for ((to, left), right) in to_vectors.iter_mut().zip(left_vectors).zip(right_vectors) {
        *to = simd.mul_f32s(*left, *right);
    }
    for ((to, left), right) in to_rest.iter_mut().zip(left_rest).zip(right_rest) {
        *to = left * right;
    }
}

/// Asks for the cache line at `address` to be brought into the second-level cache.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
