//! Moving tiles of pixels into Winograd's domain and back.

use std::ops::Range;

use pulp::Simd;

use crate::epilogue::{Destination, RawEpilogue, Writer};
use crate::lookahead::Lookahead;
use crate::matrix::{Matrix, MatrixMut};
use crate::planes::{AHEAD, PlaneLayout, Planes, Target};
use crate::shape::{ConvShape, len_of};
use crate::simd::{load, opaque_number, prefetch};
use crate::transforms::{Columns, LONGEST_LINE, Line, Output, Rows, Transform, transform_tile};

pub const MAX_CHANNELS: usize = 4096;
/// Stands in for a tile's row of padding.
static ZEROS: [f32; LONGEST_LINE * MAX_CHANNELS] = [0.0; _];

/// About how many vector multiplications take as long as transforming one vector of a tile.
pub const TRANSFORM_WORK: usize = 200;

/// Values in a transformed tile of `m`×`m` output pixels.
pub const fn positions(m: usize) -> usize {
    (m + 2) * (m + 2)
}

/// The tiles that cover a batch of images, numbered row by row.
#[derive(Clone, Copy)]
pub struct Grid<const M: usize> {
    height: usize,
    width: usize,
    /// Tiles down and across an image.
    down: usize,
    across: usize,
    /// In the whole batch. `usize::MAX` if there are too many, which no matrix has as its rows.
    pixels: usize,
    tiles: usize,
}

/// A tile's first output pixel.
#[derive(Clone, Copy)]
struct Corner {
    image: usize,
    y: usize,
    x: usize,
}

impl<const M: usize> Grid<M> {
    pub fn new(shape: &ConvShape) -> Self {
        const { assert!(matches!(M, 2 | 3 | 4 | 6 | 8)) };
        let ConvShape { batch, height, width, .. } = *shape;
        let down = height.div_ceil(M);
        let across = width.div_ceil(M);
        Self {
            height,
            width,
            down,
            across,
            pixels: len_of([batch, height, width]),
            tiles: len_of([batch, down, across]),
        }
    }

    pub fn pixels(&self) -> usize {
        self.pixels
    }

    pub fn tiles(&self) -> usize {
        self.tiles
    }

    #[inline(always)]
    fn corner(&self, tile: usize) -> Corner {
        let line = tile / self.across;
        Corner { image: line / self.down, y: line % self.down * M, x: tile % self.across * M }
    }

    /// The corner of the next tile, without a division.
    #[inline(always)]
    fn next(&self, corner: Corner) -> Corner {
        let Corner { image, y, x } = corner;
        if x + M < self.width {
            Corner { image, y, x: x + M }
        } else if y + M < self.height {
            Corner { image, y: y + M, x: 0 }
        } else {
            Corner { image: image + 1, y: 0, x: 0 }
        }
    }

    /// Transforms some tiles of the `[pixel, channel]` matrix `source` into `target`.
    pub fn transform<T: Transform>(&self, source: Matrix, tiles: Range<usize>, mut target: impl Target) {
        assert!(source.rows() == self.pixels && tiles.end <= self.tiles, "the tiles are outside the images");
        assert!(source.stride() <= MAX_CHANNELS, "there are too many channels");
        target.assert_room(len_of([T::TO, T::TO]), [tiles.len(), source.columns()]);
        // SAFETY: by the assertions.
        unsafe { vectorized!(|simd| self.transform_with::<_, T>(simd, source, tiles, target)) }
    }

    /// # Safety
    /// `tiles` are in the grid. `source` has a row for each pixel, and a stride of at most
    /// [`MAX_CHANNELS`]. `target` has room for `T::TO²` positions of their channels.
    #[inline(always)]
    unsafe fn transform_with<S: Simd, T: Transform>(
        &self,
        simd: S,
        source: Matrix,
        tiles: Range<usize>,
        mut target: impl Target,
    ) {
        let lookahead = Lookahead::of_this_thread();
        let channels = source.columns();
        let stride = source.stride();
        let vectors = whole_vectors::<S>(channels);
        let border = (T::FROM - M) / 2;
        let mut corner = self.corner(tiles.start);
        for index in 0..tiles.len() {
            // These wrap around in the padding, and come back when an offset inside the image is added.
            let top = corner.y.wrapping_sub(border);
            let left = corner.x.wrapping_sub(border);
            let first_pixel =
                (corner.image * self.height).wrapping_add(top).wrapping_mul(self.width).wrapping_add(left);
            let first = source.start().wrapping_add(first_pixel.wrapping_mul(stride));
            let mut rows = [ZEROS.as_ptr(); LONGEST_LINE];
            for y in 0..T::FROM {
                if top.wrapping_add(y) < self.height {
                    rows[y] = first.wrapping_add(y * self.width * stride);
                }
            }
            for vector in 0..vectors {
                lookahead.advance(TRANSFORM_WORK);
                let channel = opaque_number(vector * S::F32_LANES);
                let mut pixels = Pixels { simd, rows, offset: channel, stride, left, width: self.width };
                let mut planes = target.at(simd, index, opaque_number(vector));
                // SAFETY: each of `rows` is in the image or is `ZEROS`, which has a line of pixels of any allowed
                // stride. The vector is among the source's channels, and the target gets them in order.
                unsafe { transform_tile::<S, T>(simd, &mut pixels, &mut planes) };
            }
            corner = self.next(corner);
        }
    }

    /// Transforms products back into some channels of some tiles of the output, through its epilogue.
    ///
    /// # Safety
    /// No other task uses these channels of these tiles.
    pub unsafe fn write_output(
        &self,
        products: &[f32],
        layout: PlaneLayout,
        tiles: Range<usize>,
        channels: Range<usize>,
        output: &Destination,
    ) {
        let matrix = output.matrix();
        assert!(matrix.rows() == self.pixels && tiles.end <= self.tiles, "the tiles are outside the images");
        assert!(channels.end <= matrix.columns(), "the channels are outside the output");
        let products =
            Matrix::new(products, positions(M), layout.used_len([tiles.len(), channels.len()]), layout.plane);
        let job = OutputJob {
            products,
            tile_stride: layout.row,
            tiles,
            start: matrix.start().wrapping_add(channels.start),
            channels: channels.len(),
            stride: matrix.columns(),
            epilogue: output.epilogue().advanced(channels.start, channels.start),
        };
        // SAFETY: by the assertions, the size that `products` was made with, and the caller's promise.
        // An output's epilogue covers all of it, and has the parts that it says it has.
        unsafe {
            match (job.epilogue.adds(), job.epilogue.activates()) {
                (false, false) => vectorized!(|simd| self.write_output_with::<_, false, false>(simd, job)),
                (true, false) => vectorized!(|simd| self.write_output_with::<_, true, false>(simd, job)),
                (false, true) => vectorized!(|simd| self.write_output_with::<_, false, true>(simd, job)),
                (true, true) => vectorized!(|simd| self.write_output_with::<_, true, true>(simd, job)),
            }
        }
    }

    /// # Safety
    /// The job's tiles are in the grid, and its products have a row for each position with the channels of each tile.
    /// Its output and epilogue are valid at every pixel of the grid, and no other thread uses them at these tiles.
    /// With `ADDS`, the epilogue has a residual.
    #[inline(always)]
    unsafe fn write_output_with<S: Simd, const ADDS: bool, const ACTIVATES: bool>(&self, simd: S, job: OutputJob) {
        let OutputJob { products, tile_stride, tiles, start: output, channels, stride, epilogue } = job;
        let lookahead = Lookahead::of_this_thread();
        let vectors = whole_vectors::<S>(channels);
        let mut corner = self.corner(tiles.start);
        for index in 0..tiles.len() {
            let first = ((corner.image * self.height + corner.y) * self.width + corner.x) * stride;
            for vector in 0..vectors {
                lookahead.advance(TRANSFORM_WORK);
                let channel = opaque_number(vector * S::F32_LANES);
                let start = products.start().wrapping_add(index * tile_stride + channel).cast_mut();
                let mut planes = Planes { simd, next: start, plane: products.stride() };
                let mut tile = OutputTile::<S, ADDS, ACTIVATES> {
                    // SAFETY: the vector is among the output's channels.
                    writer: unsafe { Writer::new(simd, epilogue.advanced(0, channel), output) },
                    offset: first + channel,
                    rows_left: self.height - corner.y,
                    columns_left: self.width - corner.x,
                    row_stride: self.width * stride,
                    pixel_stride: stride,
                };
                // SAFETY: the vector is in each row of the products, and the tile is cut at the image's edge.
                unsafe { transform_tile::<S, Output<M>>(simd, &mut planes, &mut tile) };
            }
            corner = self.next(corner);
        }
    }
}

/// Transforms each column of `from`, which holds a tile with one position in each row, into a column of `to`.
#[inline(always)]
pub fn transform_planes<T: Transform>(from: Matrix, to: MatrixMut) {
    assert!(from.rows() == len_of([T::FROM; 2]) && to.rows() == len_of([T::TO; 2]), "the tiles have the wrong size");
    assert!(from.columns() == to.columns(), "the numbers of tiles differ");
    // SAFETY: by the assertions.
    unsafe { vectorized!(|simd| transform_planes_with::<_, T>(simd, from, to)) }
}

/// # Safety
/// `from` has `T::FROM²` rows and `to` has `T::TO²`. They have the same number of columns.
#[inline(always)]
unsafe fn transform_planes_with<S: Simd, T: Transform>(simd: S, from: Matrix, to: MatrixMut) {
    for vector in 0..whole_vectors::<S>(from.columns()) {
        let column = vector * S::F32_LANES;
        let mut source = Planes { simd, next: from.start().wrapping_add(column).cast_mut(), plane: from.stride() };
        let mut target = Planes { simd, next: to.start().wrapping_add(column), plane: to.stride() };
        // SAFETY: the vector is in each row of both matrices.
        unsafe { transform_tile::<S, T>(simd, &mut source, &mut target) };
    }
}

#[inline(always)]
fn whole_vectors<S: Simd>(channels: usize) -> usize {
    assert!(channels.is_multiple_of(S::F32_LANES), "the channels do not fill whole vectors");
    channels / S::F32_LANES
}

/// Products on their way into some channels of an output.
struct OutputJob<'a> {
    products: Matrix<'a>,
    tile_stride: usize,
    tiles: Range<usize>,
    start: *mut f32,
    channels: usize,
    /// Floats from one pixel to the next.
    stride: usize,
    epilogue: RawEpilogue,
}

// Each of these walks from one address to the next. The compiler would otherwise keep a table of addresses on the stack.

/// One vector of channels of a tile in its image. It is readable if each of the tile's `rows` has
/// that vector at every column that is inside the image.
struct Pixels<S> {
    simd: S,
    rows: [*const f32; LONGEST_LINE],
    /// Of the next column's vector, within each row.
    offset: usize,
    stride: usize,
    /// The first column, which wraps around if it is padding.
    left: usize,
    width: usize,
}

impl<S: Simd> Columns<S> for Pixels<S> {
    #[inline(always)]
    unsafe fn column(&mut self, x: usize, len: usize) -> Option<Line<S>> {
        let offset = self.offset;
        self.offset = opaque_number(offset + self.stride);
        if self.left.wrapping_add(x) >= self.width {
            return None;
        }
        let mut column = [self.simd.splat_f32s(0.0); LONGEST_LINE];
        for y in 0..len {
            // SAFETY: the caller promises that the rows are readable, and the column is inside the image.
            column[y] = unsafe { load::<S>(self.rows[y].wrapping_add(offset)) };
            prefetch(self.rows[y].wrapping_add(offset + AHEAD));
        }
        Some(column)
    }
}

/// One vector of channels of an output tile. It is writable if the writer may write each of the
/// tile's pixels that is inside the image.
struct OutputTile<S: Simd, const ADDS: bool, const ACTIVATES: bool> {
    writer: Writer<S, ADDS, ACTIVATES>,
    /// Of the next row.
    offset: usize,
    /// From the tile's corner to the image's edges.
    rows_left: usize,
    columns_left: usize,
    row_stride: usize,
    pixel_stride: usize,
}

impl<S: Simd, const ADDS: bool, const ACTIVATES: bool> Rows<S> for OutputTile<S, ADDS, ACTIVATES> {
    #[inline(always)]
    unsafe fn write_row(&mut self, y: usize, row: &[S::f32s]) {
        let mut offset = self.offset;
        self.offset = opaque_number(offset + self.row_stride);
        if y < self.rows_left {
            for x in 0..row.len() {
                if x < self.columns_left {
                    // SAFETY: the caller promises that the tile is writable, and the pixel is inside the image.
                    unsafe { self.writer.write(offset, row[x]) };
                }
                offset = opaque_number(offset + self.pixel_stride);
            }
        }
    }
}
