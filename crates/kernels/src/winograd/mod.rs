//! 3×3 convolution by Winograd's algorithm, in tiles of `M`×`M` output pixels.
//!
//! A block of tiles is transformed into one matrix for each of a tile's `(M + 2)²` positions,
//! multiplied, and transformed back before it leaves the cache. Those matrices are called planes.

mod backward;
mod forward;
mod tap_sums;
mod weights;

pub use backward::{backward, backward_into, sums_len, sums_to_taps};
pub use forward::forward;
pub use weights::{WINDOW, applies, pack, pack_reversed};
