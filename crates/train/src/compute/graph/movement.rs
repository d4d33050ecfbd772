//! The operations that only move values.

use burn::tensor::{Int, Tensor};
use dawnwatch_graph::{Op, View};

/// The tensors between a graph's nodes.
pub type Rows = Tensor<2>;

/// The axes of a transposition that Burn does itself, besides the items'.
const MOST_AXES: usize = 5;

/// The places that an operation selects, if it is done in that way.
pub fn indices(op: &Op) -> Option<Vec<i32>> {
    match op {
        Op::Gather { indices, .. } => Some(indices.iter().map(|&index| index as i32).collect()),
        Op::View(view) if transposition(view).is_none() => Some(view.offsets().map(|offset| offset as i32).collect()),
        _ => None,
    }
}

/// The shape and the order of axes by which a view transposes a run of values, if that is all it does.
fn transposition(view: &View) -> Option<(Vec<usize>, Vec<usize>)> {
    view.as_transposition().filter(|(shape, _)| shape.len() <= MOST_AXES)
}

pub fn view(input: Rows, view: &View, indices: Option<Tensor<1, Int>>) -> Rows {
    let Some((shape, order)) = transposition(view) else {
        return input.select(1, indices.expect("any other view has indices"));
    };
    let mut extents = [1; MOST_AXES + 1];
    let mut axes: [usize; MOST_AXES + 1] = std::array::from_fn(|axis| axis);
    extents[0] = input.dims()[0];
    for (axis, (&extent, &source)) in shape.iter().zip(&order).enumerate() {
        extents[axis + 1] = extent;
        axes[axis + 1] = source + 1;
    }
    input.narrow(1, view.start(), view.count()).reshape(extents).permute(axes).flatten(1, MOST_AXES)
}

/// The same values as any number of matrices.
pub fn matrices(values: Rows, rows: usize, columns: usize) -> Tensor<3> {
    values.reshape([-1, rows as i64, columns as i64])
}

/// The same values in rows of this width.
pub fn in_rows(values: Rows, width: usize) -> Rows {
    values.reshape([-1, width as i64])
}

/// As `[all before the axis, the axis, all after it]`.
pub fn around(values: Rows, shape: &[usize], axis: usize) -> Tensor<3> {
    matrices(values, shape[axis], shape[axis + 1..].iter().product())
}

pub fn pad(mut values: Rows, shape: &[usize], amounts: &[(usize, usize)], value: f32) -> Rows {
    // From the outermost axis, since the shape after an axis is then still the input's.
    for (axis, &(before, after)) in amounts.iter().enumerate().filter(|(_, amounts)| **amounts != (0, 0)) {
        let middle = around(values, shape, axis);
        let [outer, _, inner] = middle.dims();
        let border =
            |extent: usize| (extent > 0).then(|| Tensor::full([outer, extent, inner], value, &middle.device()));
        let parts = [border(before), Some(middle.clone()), border(after)];
        values = Tensor::cat(parts.into_iter().flatten().collect(), 1).flatten(1, 2);
    }
    values
}
