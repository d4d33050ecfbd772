//! The innermost loops of a depthwise convolution: a window's way over one plane, a tile of pixels at a time.

use pulp::Simd;

use super::function::Function;
use super::geometry::Sliding;
use super::group::Group;
use crate::matrix::MatrixMut;
use crate::simd::{store, store_some};

#[derive(Clone, Copy)]
pub struct Slide<'a> {
    pub window: &'a Sliding,
    pub output_width: usize,
    /// For each output row and each row of the window, where that input row starts in the plane, in vectors.
    pub sources: &'a [Option<usize>],
    /// A vector for the bias, and then one for each tap.
    pub weights: &'a [f32],
    /// Its rows are long enough for whole tiles.
    pub plane: &'a [f32],
    pub function: Function,
}

impl Slide<'_> {
    /// `tile` is 7 or 8. `output` has a row for each pixel, and at most one vector of channels.
    pub fn run(self, tile: usize, output: MatrixMut) {
        let rows = self.sources.len() / self.window.size[0];
        assert_eq!(rows.checked_mul(self.output_width), Some(output.rows()), "the output has the wrong size");
        if tile == 7 { self.choose::<7>(output) } else { self.choose::<8>(output) }
    }

    fn choose<const TILE: usize>(self, output: MatrixMut) {
        match (self.window.size[1], self.window.stride[1], self.window.dilation[1]) {
            (3, 1, 1) => self.run_with::<TILE, 3, 1>(output),
            (3, 2, 1) => self.run_with::<TILE, 3, 2>(output),
            (5, 1, 1) => self.run_with::<TILE, 5, 1>(output),
            (5, 2, 1) => self.run_with::<TILE, 5, 2>(output),
            (7, 1, 1) => self.run_with::<TILE, 7, 1>(output),
            _ => self.run_with::<TILE, 0, 0>(output),
        }
    }

    /// A `SIZE` of zero serves any window, more slowly.
    #[inline(never)]
    fn run_with<const TILE: usize, const SIZE: usize, const STRIDE: usize>(self, output: MatrixMut) {
        vectorized!(|simd| self.all_tiles::<_, TILE, SIZE, STRIDE>(simd, output));
    }

    #[inline(always)]
    fn all_tiles<S: Simd, const TILE: usize, const SIZE: usize, const STRIDE: usize>(
        self,
        simd: S,
        mut output: MatrixMut,
    ) {
        let Sliding { size: [height, width], stride: [_, stride], dilation: [_, dilation], .. } = *self.window;
        let size = if SIZE == 0 { width } else { SIZE };
        let stride = if SIZE == 0 { stride } else { STRIDE };
        let (plane, _) = S::as_simd_f32s(self.plane);
        let (bias, taps) = S::as_simd_f32s(self.weights).0.split_first().expect("the bias comes first");
        for (y, sources) in self.sources.chunks_exact(height).enumerate() {
            let mut x = 0;
            while x < self.output_width {
                let mut sums = [*bias; TILE];
                for (source, taps) in sources.iter().zip(taps.chunks_exact(size)) {
                    let Some(source) = source else { continue };
                    let row = &plane[source + x * stride..];
                    if const { SIZE > 0 } {
                        add_row::<S, TILE, SIZE, STRIDE>(simd, &mut sums, row, taps);
                        continue;
                    }
                    for (tap, &weight) in taps.iter().enumerate() {
                        unrolled!(for pixel in 0..TILE {
                            sums[pixel] =
                                simd.mul_add_e_f32s(row[pixel * stride + tap * dilation], weight, sums[pixel]);
                        });
                    }
                }
                let count = TILE.min(self.output_width - x);
                self.write(simd, sums, count, &mut output, y * self.output_width + x);
                x += TILE;
            }
        }
    }

    /// Writes `count` of the sums to the rows from `first` on.
    #[inline(always)]
    fn write<S: Simd, const TILE: usize>(
        &self,
        simd: S,
        sums: [S::f32s; TILE],
        count: usize,
        output: &mut MatrixMut,
        first: usize,
    ) {
        let sums = self.function.apply(Group::new(simd, sums)).vectors;
        if count == TILE && output.columns() == S::F32_LANES && output.rows().saturating_sub(first) >= TILE {
            let start = output.start().wrapping_add(first * output.stride());
            unrolled!(for pixel in 0..TILE {
                // SAFETY: the row is in the output, and is one whole vector.
                unsafe { store::<S>(start.add(pixel * output.stride()), sums[pixel]) };
            });
            return;
        }
        unrolled!(for pixel in 0..TILE {
            if pixel < count {
                store_some(simd, output.row_mut(first + pixel), sums[pixel]);
            }
        });
    }
}

/// Adds one row of the window to a tile's sums.
#[inline(always)]
fn add_row<S: Simd, const TILE: usize, const SIZE: usize, const STRIDE: usize>(
    simd: S,
    sums: &mut [S::f32s; TILE],
    row: &[S::f32s],
    taps: &[S::f32s],
) {
    let row = &row[..(TILE - 1) * STRIDE + SIZE];
    unrolled!(for pixel in 0..TILE {
        for tap in 0..SIZE {
            sums[pixel] = simd.mul_add_e_f32s(row[pixel * STRIDE + tap], taps[tap], sums[pixel]);
        }
    });
}
