//! Transformed tiles in memory: a `[tile, channel]` plane for each position, as floats or as pairs in bf16.

use pulp::Simd;

use crate::bf16::Precision;
use crate::matrix::{Matrix, MatrixMut};
use crate::scratch::staggered;
use crate::shape::len_of;
use crate::simd::{self, load, opaque, prefetch, store};
use crate::transforms::{Columns, LONGEST_LINE, Line, Rows};

/// A transform follows more runs of memory than a core foresees, so it asks for each so many floats early.
pub const AHEAD: usize = 32;

/// Strides are in floats.
#[derive(Clone, Copy)]
pub struct PlaneLayout {
    pub plane: usize,
    pub row: usize,
}

impl PlaneLayout {
    pub fn new(rows: usize, columns: usize) -> Self {
        // A sum over tiles walks down a column, whose rows must not share a few cache sets.
        let row = if columns >= 64 { staggered(columns) } else { columns };
        Self { plane: staggered(rows * row), row }
    }

    /// How far before the `inputs` these planes start, so that each takes the place of inputs that have just been used
    /// and are still in cache.
    pub fn headroom_before(self, inputs: Self, positions: usize) -> usize {
        (positions * self.plane).saturating_sub((positions - 1) * inputs.plane).max(self.plane)
    }

    /// The floats that a plane's rows span.
    pub fn used_len(self, [rows, columns]: [usize; 2]) -> usize {
        assert!(rows > 0, "there are no tiles");
        len_of([rows - 1, self.row]).saturating_add(columns)
    }

    #[inline(always)]
    pub fn matrix(self, planes: &[f32], position: usize, size: [usize; 2]) -> Matrix<'_> {
        Matrix::new(&planes[position * self.plane..], size[0], size[1], self.row)
    }

    #[inline(always)]
    pub fn matrix_mut(self, planes: &mut [f32], position: usize, size: [usize; 2]) -> MatrixMut<'_> {
        MatrixMut::new(&mut planes[position * self.plane..], size[0], size[1], self.row)
    }
}

/// The floats of a row that has so many channels. In bf16 each two vectors of them are one: see [`PairedChannels`].
pub fn row_len(channels: usize, precision: Precision) -> usize {
    precision.packed(channels.next_multiple_of(precision.packing() * simd::lanes()))
}

/// Where a transform puts its tiles.
pub trait Target {
    /// Panics unless it has room for so many positions of `[tiles, channels]`.
    fn assert_room(&mut self, positions: usize, size: [usize; 2]);

    /// It is writable for a tile and a vector that there is room for, once those before it are written.
    fn at<S: Simd>(&mut self, simd: S, tile: usize, vector: usize) -> impl Rows<S> + use<S, Self>;
}

pub struct Unrounded<'a>(pub &'a mut [f32], pub PlaneLayout);
/// For a sum over channels. A float holds the same lane of two neighbouring vectors, which needs no shuffle.
pub struct PairedChannels<'a>(pub &'a mut [f32], pub PlaneLayout);
/// For a sum over tiles. A row holds two tiles.
pub struct PairedTiles<'a>(pub &'a mut [f32], pub PlaneLayout);

fn assert_planes(values: &mut [f32], layout: PlaneLayout, positions: usize, size: [usize; 2]) {
    MatrixMut::new(values, positions, layout.used_len(size), layout.plane);
}

#[inline(always)]
fn planes_at<S: Simd>(simd: S, values: &mut [f32], layout: PlaneLayout, row: usize, vector: usize) -> Planes<S> {
    Planes {
        simd,
        next: values.as_mut_ptr().wrapping_add(row * layout.row + vector * S::F32_LANES),
        plane: layout.plane,
    }
}

impl<'a> Target for Unrounded<'a> {
    fn assert_room(&mut self, positions: usize, size: [usize; 2]) {
        assert_planes(self.0, self.1, positions, size);
    }

    #[inline(always)]
    fn at<S: Simd>(&mut self, simd: S, tile: usize, vector: usize) -> impl Rows<S> + use<'a, S> {
        planes_at(simd, self.0, self.1, tile, vector)
    }
}

impl<'a> Target for PairedChannels<'a> {
    fn assert_room(&mut self, positions: usize, [tiles, channels]: [usize; 2]) {
        assert_planes(self.0, self.1, positions, [tiles, row_len(channels, Precision::Bf16)]);
    }

    #[inline(always)]
    fn at<S: Simd>(&mut self, simd: S, tile: usize, vector: usize) -> impl Rows<S> + use<'a, S> {
        Halves { planes: planes_at(simd, self.0, self.1, tile, vector / 2), is_second: vector % 2 == 1 }
    }
}

impl<'a> Target for PairedTiles<'a> {
    fn assert_room(&mut self, positions: usize, [tiles, channels]: [usize; 2]) {
        assert_planes(self.0, self.1, positions, [tiles.div_ceil(2), channels]);
    }

    #[inline(always)]
    fn at<S: Simd>(&mut self, simd: S, tile: usize, vector: usize) -> impl Rows<S> + use<'a, S> {
        Halves { planes: planes_at(simd, self.0, self.1, tile / 2, vector), is_second: tile % 2 == 1 }
    }
}

impl<A: Target, B: Target> Target for (A, B) {
    fn assert_room(&mut self, positions: usize, size: [usize; 2]) {
        self.0.assert_room(positions, size);
        self.1.assert_room(positions, size);
    }

    #[inline(always)]
    fn at<S: Simd>(&mut self, simd: S, tile: usize, vector: usize) -> impl Rows<S> + use<S, A, B> {
        (self.0.at(simd, tile, vector), self.1.at(simd, tile, vector))
    }
}

impl<S: Simd, A: Rows<S>, B: Rows<S>> Rows<S> for (A, B) {
    #[inline(always)]
    unsafe fn write_row(&mut self, y: usize, row: &[S::f32s]) {
        // SAFETY: the caller's promise holds for both.
        unsafe {
            self.0.write_row(y, row);
            self.1.write_row(y, row);
        }
    }
}

/// One vector at each of a tile's positions, `plane` floats apart. It is readable or writable if all of them are.
///
/// It walks from one address to the next. The compiler would otherwise keep a table of addresses on the stack.
pub struct Planes<S> {
    pub simd: S,
    /// The start of the next column or row.
    pub next: *mut f32,
    pub plane: usize,
}

impl<S> Planes<S> {
    #[inline(always)]
    fn take_next(&mut self) -> *mut f32 {
        let current = self.next;
        prefetch(current.wrapping_add(AHEAD));
        self.next = opaque(current.wrapping_add(self.plane));
        current
    }
}

impl<S: Simd> Columns<S> for Planes<S> {
    #[inline(always)]
    unsafe fn column(&mut self, _x: usize, len: usize) -> Option<Line<S>> {
        let mut column = [self.simd.splat_f32s(0.0); LONGEST_LINE];
        let mut at = self.take_next();
        for y in 0..len {
            // SAFETY: position `y * len + x` is one of the tile's, which the caller promises are readable.
            column[y] = unsafe { load::<S>(at) };
            prefetch(at.wrapping_add(AHEAD));
            at = opaque(at.wrapping_add(len * self.plane));
        }
        Some(column)
    }
}

impl<S: Simd> Rows<S> for Planes<S> {
    #[inline(always)]
    unsafe fn write_row(&mut self, _y: usize, row: &[S::f32s]) {
        for x in 0..row.len() {
            // SAFETY: position `y * row.len() + x` is one of the tile's, which the caller promises are writable.
            unsafe { store::<S>(self.take_next(), row[x]) }
        }
    }
}

/// One half of each pair. Writing the first clears the second.
struct Halves<S> {
    planes: Planes<S>,
    is_second: bool,
}

/// The nearest number of eight significant bits, by Veltkamp's splitting. Adding to the bits could turn a NaN into zero.
#[inline(always)]
fn rounded_bits<S: Simd>(simd: S, value: S::f32s) -> S::u32s {
    const SHIFT: f32 = 65536.0;
    let sum = simd.mul_f32s(value, simd.splat_f32s(SHIFT + 1.0));
    simd.transmute_u32s_f32s(simd.mul_add_e_f32s(value, simd.splat_f32s(-SHIFT), sum))
}

impl<S: Simd> Rows<S> for Halves<S> {
    #[inline(always)]
    unsafe fn write_row(&mut self, _y: usize, row: &[S::f32s]) {
        let simd = self.planes.simd;
        // SAFETY: the row's positions are the tile's, which the caller promises are writable.
        unsafe {
            if self.is_second {
                for x in 0..row.len() {
                    let at = self.planes.take_next();
                    let second = simd.and_u32s(rounded_bits(simd, row[x]), simd.splat_u32s(0xffff_0000));
                    store::<S>(at, simd.or_f32s(load::<S>(at), simd.transmute_f32s_u32s(second)));
                }
            } else {
                for x in 0..row.len() {
                    let first = simd.wrapping_dyn_shr_u32s(rounded_bits(simd, row[x]), simd.splat_u32s(16));
                    store::<S>(self.planes.take_next(), simd.transmute_f32s_u32s(first));
                }
            }
        }
    }
}
