//! Turns a [`Buffer`] into the `Bytes` that Burn's tensors are stored in, without a copy.
//!
//! This belongs beside the code that uses Burn. It is here because it needs `unsafe`, which every
//! other crate forbids. `Bytes` comes from `cubecl-environment`, so this crate still does not depend on Burn.

use std::mem::MaybeUninit;

use cubecl_environment::bytes::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

use crate::buffer::Buffer;

impl Buffer {
    /// Dropping the result drops the buffer.
    pub fn into_bytes(self) -> Bytes {
        let len = size_of_val::<[f32]>(&self);
        // SAFETY: the controller's memory is exactly `len` initialised bytes.
        unsafe { Bytes::from_controller(Box::new(Controller(self)), len) }
    }
}

struct Controller(Buffer);

impl AllocationController for Controller {
    fn alloc_align(&self) -> usize {
        align_of::<f32>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(&mut self, _: AccessPolicy) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let floats: &mut [f32] = &mut self.0;
        let len = size_of_val(floats);
        // SAFETY: the same memory seen as bytes. The caller writes only initialised ones, and any bits are a float.
        Ok(unsafe { std::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), len) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        let floats: &[f32] = &self.0;
        // SAFETY: the same memory seen as bytes.
        Ok(unsafe { std::slice::from_raw_parts(floats.as_ptr().cast(), size_of_val(floats)) })
    }
}
