//! Row-major views of slices. Making one checks its bounds, so that kernels can follow its pointer without checks.
//!
//! Every view has at least one row and one column, and its rows do not overlap.

use std::marker::PhantomData;
use std::ops::Range;

/// Whether a kernel replaces its output's old values or adds to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    Replace,
    Add,
}

#[inline(always)]
fn assert_fits(len: usize, rows: usize, columns: usize, stride: usize) {
    assert!(rows > 0 && columns > 0 && columns <= stride, "the matrix is empty, or its rows overlap");
    let end = (rows - 1).checked_mul(stride).and_then(|last_row| last_row.checked_add(columns));
    assert!(end.is_some_and(|end| end <= len), "the matrix does not fit its slice");
}

/// `rows` runs of `columns` floats, `stride` floats apart.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    stride: usize,
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn new(values: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert_fits(values.len(), rows, columns, stride);
        Self { values, rows, columns, stride }
    }

    /// A matrix with no gaps between its rows.
    #[inline(always)]
    pub fn dense(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::new(values, rows, columns, columns)
    }

    /// Only these rows and columns.
    #[inline(always)]
    pub fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "the block is outside its matrix");
        Self::new(&self.values[rows.start * self.stride + columns.start..], rows.len(), columns.len(), self.stride)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.columns]
    }

    /// All that lies from the start of this row on.
    pub fn values_from(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..]
    }

    #[inline(always)]
    pub fn start(&self) -> *const f32 {
        self.values.as_ptr()
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// `target[column, row] = self[row, column]`, with the rows of `target` `target_stride` apart.
    pub fn transpose_into(&self, target: &mut [f32], target_stride: usize) {
        const AT_ONCE: usize = 8;
        let target = MatrixMut::new(target, self.columns, self.rows, target_stride);
        for rows in crate::parallel::blocks(0..self.rows, AT_ONCE) {
            for column in 0..self.columns {
                // SAFETY: the row and the column are inside this matrix, and the target has them the other way.
                let copy = |row: usize| unsafe {
                    *target.start.add(column * target_stride + row) = *self.start().add(row * self.stride + column);
                };
                if rows.len() == AT_ONCE {
                    (0..AT_ONCE).for_each(|row| copy(rows.start + row));
                } else {
                    rows.clone().for_each(copy);
                }
            }
        }
    }
}

/// A matrix to write. It has the only access to its rows, but the gaps between them may be another task's.
pub struct MatrixMut<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> MatrixMut<'a> {
    #[inline(always)]
    pub fn new(values: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert_fits(values.len(), rows, columns, stride);
        Self { start: values.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    /// A matrix with no gaps between its rows.
    #[inline(always)]
    pub fn dense(values: &'a mut [f32], rows: usize, columns: usize) -> Self {
        Self::new(values, rows, columns, columns)
    }

    /// The same matrix, for a shorter time.
    pub fn reborrow(&mut self) -> MatrixMut<'_> {
        MatrixMut { borrow: PhantomData, ..*self }
    }

    pub fn first_rows(&mut self, rows: usize) -> MatrixMut<'_> {
        assert!((1..=self.rows).contains(&rows), "the rows are outside their matrix");
        MatrixMut { rows, ..self.reborrow() }
    }

    /// Panics unless `values` has the same size.
    pub fn write(&mut self, values: Matrix, mode: WriteMode) {
        assert!(values.rows == self.rows && values.columns == self.columns, "the sizes differ");
        for row in 0..self.rows {
            for (target, value) in self.row_mut(row).iter_mut().zip(values.row(row)) {
                *target = if mode == WriteMode::Add { *target + value } else { *value };
            }
        }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        assert!(index < self.rows, "the row is outside its matrix");
        // SAFETY: this is one of the rows that the view has the only access to.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(index * self.stride), self.columns) }
    }

    #[inline(always)]
    pub fn start(&self) -> *mut f32 {
        self.start
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }
}

/// A dense matrix that several tasks write at once, each its own blocks.
pub struct SharedMatrix<'a>(MatrixMut<'a>);

// SAFETY: its floats are only reached by `unsafe` code, which promises that each goes to one thread.
unsafe impl Sync for SharedMatrix<'_> {}

impl<'a> SharedMatrix<'a> {
    /// All of `values`, in rows of `columns`.
    pub fn new(values: &'a mut [f32], columns: usize) -> Self {
        assert!(values.len().is_multiple_of(columns), "the slice is not a whole number of rows");
        let rows = values.len() / columns;
        Self(MatrixMut::dense(values, rows, columns))
    }

    /// Panics unless the block is inside the matrix.
    ///
    /// # Safety
    /// Nothing else uses these columns of these rows while the result lives.
    #[inline(always)]
    pub unsafe fn block(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        let whole = &self.0;
        assert!(!rows.is_empty() && !columns.is_empty(), "the block is empty");
        assert!(rows.end <= whole.rows && columns.end <= whole.columns, "the block is outside its matrix");
        let start = whole.start.wrapping_add(rows.start * whole.stride + columns.start);
        MatrixMut { start, rows: rows.len(), columns: columns.len(), stride: whole.stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn start(&self) -> *mut f32 {
        self.0.start
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.0.columns
    }
}
