//! What the inference graph runs on. Every kernel takes several items that lie one after another, and gives as many.

mod attention;
mod conv;
mod depthwise;
mod direct;
mod elementwise;
mod function;
mod geometry;
mod group;
mod grouped;
mod layer;
mod matrices;
mod movement;
mod pool;
mod product;
mod rows;
mod slide;
mod strassen;
mod tile;

pub use attention::{AttentionShape, HeadPlace, attention};
pub use conv::PackedLayer;
pub use elementwise::{Arithmetic, Reduction, combine, map, reduce};
pub use function::Function;
pub(crate) use function::{apply_in_place, multiply_by_gelu_slope};
pub use geometry::{Convolution, Sliding};
pub use layer::{Layer, Operands, Rounded};
pub use matrices::{ProductShape, multiply_large, multiply_matrices};
pub use movement::{Offsets, Step, concatenate, gather, pad, walk};
pub use pool::{Pooling, pool};
pub use rows::{layer_norm, softmax};
