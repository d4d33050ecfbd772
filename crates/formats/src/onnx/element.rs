//! The numbers of `TensorProto.DataType`.

pub const F32: i32 = 1;
pub const U8: i32 = 2;
pub const I8: i32 = 3;
pub const I32: i32 = 6;
pub const I64: i32 = 7;
pub const BOOL: i32 = 9;
pub const F16: i32 = 10;
pub const F64: i32 = 11;
pub const BF16: i32 = 16;

pub fn is_float(element: i32) -> bool {
    matches!(element, F32 | F16 | F64 | BF16)
}

/// In bytes. `None` for any element but these.
pub(super) fn size(element: i32) -> Option<usize> {
    match element {
        U8 | I8 | BOOL => Some(1),
        F16 | BF16 => Some(2),
        F32 | I32 => Some(4),
        I64 | F64 => Some(8),
        _ => None,
    }
}
