//! The numbers that TFLite's `schema.fbs` gives its types, operators and fields.

pub const IDENTIFIER: &str = "TFL3";
pub const VERSION: u32 = 3;
/// Our entry among the model's metadata.
pub const CONFIG: &str = "dawnwatch";

// Tensors' types.
pub const F32: u8 = 0;
pub const I32: u8 = 2;
pub const I8: u8 = 9;

// Operators.
pub const ADD: i32 = 0;
pub const CONV_2D: i32 = 3;
pub const DEQUANTIZE: i32 = 6;
pub const FULLY_CONNECTED: i32 = 9;
pub const MAX_POOL_2D: i32 = 17;
pub const PAD: i32 = 34;
pub const MEAN: i32 = 40;
pub const REDUCE_MAX: i32 = 82;
pub const QUANTIZE: i32 = 114;
pub const GELU: i32 = 150;
/// What the old field of one byte holds for any larger number.
pub const LARGEST_DEPRECATED: i32 = 127;

/// Where a table's `index`th field is listed in its vtable.
pub const fn slot(index: u16) -> u16 {
    4 + 2 * index
}

/// Makes a module for each table, with a constant for each field's slot.
macro_rules! fields {
    ($($table:ident { $($field:ident = $index:literal),* })*) => {
        $(pub mod $table { $(pub const $field: u16 = super::slot($index);)* })*
    };
}

fields! {
    model { VERSION = 0, CODES = 1, SUBGRAPHS = 2, DESCRIPTION = 3, BUFFERS = 4, METADATA = 6 }
    code { DEPRECATED_BUILTIN = 0, VERSION = 2, BUILTIN = 3 }
    subgraph { TENSORS = 0, INPUTS = 1, OUTPUTS = 2, OPERATORS = 3 }
    tensor { SHAPE = 0, TYPE = 1, BUFFER = 2, NAME = 3, QUANTIZATION = 4, SPARSITY = 6, SIGNATURE = 7 }
    quantization { SCALES = 2, ZERO_POINTS = 3, AXIS = 6 }
    operator { CODE = 0, INPUTS = 1, OUTPUTS = 2, OPTIONS_TYPE = 3, OPTIONS = 4 }
    buffer { DATA = 0 }
    metadata { NAME = 0, BUFFER = 1 }
    window { IS_VALID = 0, STRIDE_ACROSS = 1, STRIDE_DOWN = 2 }
    conv { ACTIVATION = 3, DILATION_ACROSS = 4, DILATION_DOWN = 5 }
    pool { WIDTH = 3, HEIGHT = 4, ACTIVATION = 5 }
    elementwise { ACTIVATION = 0 }
    dense { ACTIVATION = 0 }
    gelu { IS_APPROXIMATE = 0 }
}

/// Members of the union of options.
pub mod options {
    pub const CONV: u8 = 1;
    pub const POOL: u8 = 5;
    pub const DENSE: u8 = 8;
    pub const ADD: u8 = 11;
    pub const PAD: u8 = 22;
    pub const REDUCER: u8 = 27;
    pub const GELU: u8 = 116;
}
