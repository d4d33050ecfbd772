//! Moving tiles of pixels into Winograd's domain and back.

use std::ops::Range;

use pulp::Simd;

use super::finish::{Finish, Writer};
use super::simd::{self, Upcoming, load, opaque, store};
use super::transforms::{Columns, Line, Output, Rows, Transform, transform_tile};
use crate::shape::ConvShape;

pub const MAX_CHANNELS: usize = 4096;
/// Stands in for a tile's row of padding.
static ZEROS: [f32; 6 * MAX_CHANNELS] = [0.0; _];

pub const fn positions(m: usize) -> usize {
    (m + 2) * (m + 2)
}

/// The tiles that cover a batch of images, numbered row by row.
#[derive(Clone, Copy)]
pub struct Grid<const M: usize> {
    height: usize,
    width: usize,
    down: usize,
    across: usize,
    pub count: usize,
}

impl<const M: usize> Grid<M> {
    pub fn new(shape: &ConvShape) -> Self {
        let (down, across) = (shape.height.div_ceil(M), shape.width.div_ceil(M));
        let count = shape.batch * down * across;
        Self { height: shape.height, width: shape.width, down, across, count }
    }

    /// A tile's image, and the row and column of its first output pixel.
    #[inline(always)]
    fn locate(&self, tile: usize) -> [usize; 3] {
        let line = tile / self.across;
        [line / self.down, line % self.down * M, tile % self.across * M]
    }

    #[inline(always)]
    fn advance(&self, [image, y, x]: [usize; 3]) -> [usize; 3] {
        if x + M < self.width {
            [image, y, x + M]
        } else if y + M < self.height {
            [image, y + M, 0]
        } else {
            [image + 1, 0, 0]
        }
    }

    /// About the floats that `tiles` cover, `lead` rows further down; none if they would crowd the cache.
    pub fn upcoming(&self, start: *const f32, channels: usize, tiles: &Range<usize>, lead: usize) -> Upcoming {
        let [first, end] = [tiles.start, tiles.end].map(|tile| {
            let [image, y, _] = self.locate(tile.next_multiple_of(self.across));
            (image * self.height + y + lead) * self.width * channels
        });
        Upcoming::new(start, first..if channels <= 64 { end } else { first }, positions(M))
    }

    /// Transforms some channels of some tiles into `target`, as `[position, tile, channel]`.
    pub fn spread<T: Transform>(
        &self,
        (source, stride): (&[f32], usize),
        (tiles, channels): (Range<usize>, Range<usize>),
        (target, plane): (&mut [f32], usize),
    ) {
        let pixels = self.count / (self.down * self.across) * self.height * self.width;
        assert!(tiles.end <= self.count && channels.end <= stride && source.len() == pixels * stride);
        assert!(channels.len().is_multiple_of(simd::lanes()) && stride <= MAX_CHANNELS);
        assert!(tiles.len() * channels.len() <= plane && T::TO * T::TO * plane <= target.len());
        let (source, target) = (source[channels.start..].as_ptr(), target.as_mut_ptr());
        // SAFETY: by the assertions.
        unsafe {
            vectorized!(|simd| self.spread_with::<_, T>(
                simd,
                (source, stride),
                (tiles, channels.len()),
                (target, plane)
            ))
        }
    }

    #[inline(always)]
    unsafe fn spread_with<S: Simd, T: Transform>(
        &self,
        simd: S,
        (source, stride): (*const f32, usize),
        (tiles, channels): (Range<usize>, usize),
        (target, plane): (*mut f32, usize),
    ) {
        let border = (T::FROM - M) / 2;
        let mut at = self.locate(tiles.start);
        for index in 0..tiles.len() {
            let (top, left) = (at[1].wrapping_sub(border), at[2].wrapping_sub(border));
            let corner = (at[0] * self.height).wrapping_add(top).wrapping_mul(self.width);
            let corner = source.wrapping_add(corner.wrapping_add(left).wrapping_mul(stride));
            let mut rows = [ZEROS.as_ptr(); 6];
            for y in 0..T::FROM {
                if top.wrapping_add(y) < self.height {
                    rows[y] = corner.wrapping_add(y * self.width * stride);
                }
            }
            for vector in 0..channels / S::F32_LANES {
                let channel = vector * S::F32_LANES;
                let pixels = Pixels { simd, rows, channel, stride, left, width: self.width };
                let start = target.wrapping_add(index * channels + channel);
                transform_tile::<S, T>(simd, &pixels, &mut Planes { simd, start, plane });
            }
            at = self.advance(at);
        }
    }

    /// The reverse of `spread`: turns products into finished output pixels.
    ///
    /// # Safety
    /// `products` holds every position of these tiles; `output` and `finish` cover the batch, and
    /// no other thread has these tiles.
    pub unsafe fn collect(
        &self,
        products: (*const f32, usize),
        part: (Range<usize>, usize),
        target: (*mut f32, usize, Finish),
    ) {
        // SAFETY: the caller's promise.
        unsafe { vectorized!(|simd| self.collect_with(simd, products, part, target)) }
    }

    #[inline(always)]
    unsafe fn collect_with<S: Simd>(
        &self,
        simd: S,
        (products, plane): (*const f32, usize),
        (tiles, channels): (Range<usize>, usize),
        (output, stride, finish): (*mut f32, usize, Finish),
    ) {
        let mut at = self.locate(tiles.start);
        for index in 0..tiles.len() {
            let [image, top, left] = at;
            let corner = ((image * self.height + top) * self.width + left) * stride;
            let (room, strides) = ([self.height - top, self.width - left], [self.width * stride, stride]);
            for vector in 0..channels / S::F32_LANES {
                let channel = vector * S::F32_LANES;
                let planes =
                    Planes { simd, start: products.wrapping_add(index * channels + channel).cast_mut(), plane };
                // SAFETY: the caller's promise; only pixels inside the image are written.
                let writer =
                    unsafe { Writer::new(simd, finish.at(corner + channel, channel), output.add(corner + channel)) };
                let mut outputs = Outputs { writer, room, strides };
                transform_tile::<S, Output<M>>(simd, &planes, &mut outputs);
                outputs.writer.close();
            }
            at = self.advance(at);
        }
    }
}

/// One vector of channels of a tile in its image. Made only where its rows are readable.
struct Pixels<S> {
    simd: S,
    rows: [*const f32; 6],
    channel: usize,
    stride: usize,
    /// The first column, which wraps around if it is padding.
    left: usize,
    width: usize,
}

impl<S: Simd> Columns<S> for Pixels<S> {
    #[inline(always)]
    fn column(&self, x: usize, len: usize) -> Option<Line<S>> {
        if self.left.wrapping_add(x) >= self.width {
            return None;
        }
        let mut column = [self.simd.splat_f32s(0.0); 6];
        for y in 0..len {
            // SAFETY: the pixel is inside its image, or among the zeros.
            column[y] = unsafe { load::<S>(self.rows[y].wrapping_add(x * self.stride + self.channel)) };
        }
        Some(column)
    }
}

/// One vector at each of a tile's positions, `plane` floats apart. Made only where all of them
/// are this thread's to use.
struct Planes<S> {
    simd: S,
    start: *mut f32,
    plane: usize,
}

impl<S: Simd> Columns<S> for Planes<S> {
    #[inline(always)]
    fn column(&self, x: usize, len: usize) -> Option<Line<S>> {
        let mut column = [self.simd.splat_f32s(0.0); 6];
        let start = opaque(self.start.wrapping_add(x * self.plane));
        for y in 0..len {
            // SAFETY: one of the positions.
            column[y] = unsafe { load::<S>(start.add(y * len * self.plane)) };
        }
        Some(column)
    }
}

impl<S: Simd> Rows<S> for Planes<S> {
    #[inline(always)]
    fn take_row(&mut self, y: usize, row: &[S::f32s]) {
        let start = opaque(self.start.wrapping_add(y * row.len() * self.plane));
        for x in 0..row.len() {
            // SAFETY: one of the positions.
            unsafe { store::<S>(start.add(x * self.plane), row[x]) }
        }
    }
}

/// A tile of the output, which the image's edge may cut to `room`.
struct Outputs<S: Simd> {
    writer: Writer<S>,
    room: [usize; 2],
    strides: [usize; 2],
}

impl<S: Simd> Rows<S> for Outputs<S> {
    #[inline(always)]
    fn take_row(&mut self, y: usize, row: &[S::f32s]) {
        if y < self.room[0] {
            for x in 0..row.len() {
                if x < self.room[1] {
                    self.writer.write(y * self.strides[0] + x * self.strides[1], row[x]);
                }
            }
        }
    }
}

/// Transforms `len` consecutive channels between two sets of planes.
///
/// # Safety
/// Both have those channels at each position, and no other thread uses those of `to`.
pub unsafe fn transform_run<T: Transform>(len: usize, from: (*const f32, usize), to: (*mut f32, usize)) {
    #[inline(always)]
    fn with<S: Simd, T: Transform>(simd: S, len: usize, from: (*const f32, usize), to: (*mut f32, usize)) {
        for channel in (0..len).step_by(S::F32_LANES) {
            let from = Planes { simd, start: from.0.wrapping_add(channel).cast_mut(), plane: from.1 };
            transform_tile::<S, T>(simd, &from, &mut Planes { simd, start: to.0.wrapping_add(channel), plane: to.1 });
        }
    }
    vectorized!(|simd| with::<_, T>(simd, len, from, to))
}
