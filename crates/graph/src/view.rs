//! Transpositions, slices and broadcasts, as one kind of thing that composes.

use std::cmp::Reverse;
use std::ops::Range;

use dawnwatch_kernels::inference::{Offsets, Step};

/// A walk through a flat tensor. The values that it visits, in order, are the result.
///
/// Its steps are as few as can be, so two views that visit the same places are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    start: usize,
    steps: Vec<Step>,
}

/// The axes of a tensor in row-major order.
fn dense_steps(shape: &[usize]) -> Vec<Step> {
    let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
    shape.iter().enumerate().map(|(axis, &count)| Step { count, stride: stride(axis) }).collect()
}

pub(crate) fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

/// The order that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<usize> = (0..order.len()).collect();
    inverse.sort_by_key(|&place| order[place]);
    inverse
}

impl View {
    fn new(start: usize, all_steps: impl IntoIterator<Item = Step>) -> Self {
        let mut steps = Vec::<Step>::new();
        for step in all_steps.into_iter().filter(|step| step.count != 1) {
            match steps.last_mut() {
                Some(outer) if outer.stride == step.stride * step.count as isize => {
                    *outer = Step { count: outer.count * step.count, stride: step.stride };
                }
                _ => steps.push(step),
            }
        }
        Self { start, steps }
    }

    pub fn range(range: Range<usize>) -> Self {
        Self::new(range.start, [Step { count: range.len(), stride: 1 }])
    }

    /// The result's axes are those of `shape` in this order.
    pub fn transposition(shape: &[usize], order: &[usize]) -> Self {
        Self::new(0, permuted(&dense_steps(shape), order))
    }

    /// Axes of extent 1 repeat. The shapes have the same number of axes.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let widen = |(step, &count): (Step, &usize)| if step.count == 1 { Step { count, stride: 0 } } else { step };
        Self::new(0, dense_steps(from).into_iter().zip(to).map(widen))
    }

    /// `count` places along one axis, from `first` on and `stride` apart.
    pub fn slice(shape: &[usize], axis: usize, first: usize, count: usize, stride: isize) -> Self {
        let mut steps = dense_steps(shape);
        let unit = steps[axis].stride;
        steps[axis] = Step { count, stride: if count > 1 { stride * unit } else { 0 } };
        Self::new(first * unit as usize, steps)
    }

    pub fn start(&self) -> usize {
        self.start
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The values in its result.
    pub fn count(&self) -> usize {
        self.steps.iter().map(|step| step.count).product()
    }

    pub fn offsets(&self) -> impl Iterator<Item = usize> + use<> {
        Offsets::new(self.start, &self.steps)
    }

    /// From the first place that it visits to the last.
    pub fn extent(&self) -> Range<usize> {
        let reaches = self.steps.iter().map(|step| step.stride * (step.count as isize - 1));
        let backwards: isize = reaches.clone().filter(|&reach| reach < 0).sum();
        let forwards: isize = reaches.filter(|&reach| reach > 0).sum();
        self.start.wrapping_add_signed(backwards)..self.start.wrapping_add_signed(forwards) + 1
    }

    /// The same walk in a tensor that lacks its first `skipped` values.
    pub(crate) fn without_first(&self, skipped: usize) -> Self {
        Self { start: self.start - skipped, steps: self.steps.clone() }
    }

    /// One view that gives what `next` finds in this one's result, if there is one.
    pub fn then(&self, next: &Self) -> Option<Self> {
        let counts: Vec<usize> = self.steps.iter().map(|step| step.count).collect();
        let units: Vec<usize> = dense_steps(&counts).iter().map(|step| step.stride as usize).collect();
        // How far along each of our axes `next` gets. None may carry over into the axis outside it.
        let mut furthest: Vec<usize> =
            units.iter().zip(&counts).map(|(unit, count)| next.start / unit % count).collect();
        let shift: isize = furthest.iter().zip(&self.steps).map(|(&index, step)| index as isize * step.stride).sum();
        let mut steps = Vec::new();
        for step in next.steps.iter().rev() {
            let mut remaining = step.count;
            let mut stride = usize::try_from(step.stride).ok()?;
            if stride == 0 {
                steps.push(*step);
                continue;
            }
            while remaining > 1 {
                let axis = units.iter().position(|&unit| unit <= stride)?;
                let jump = stride / units[axis];
                let count = remaining.min(counts[axis].div_ceil(jump));
                if !stride.is_multiple_of(units[axis]) || count < 2 || !remaining.is_multiple_of(count) {
                    return None;
                }
                furthest[axis] += (count - 1) * jump;
                steps.push(Step { count, stride: jump as isize * self.steps[axis].stride });
                remaining /= count;
                stride *= count;
            }
        }
        let stays_inside = furthest.iter().zip(&counts).all(|(index, count)| index < count);
        stays_inside.then(|| Self::new(self.start.wrapping_add_signed(shift), steps.into_iter().rev()))
    }

    /// The axes of the result, taken as `shape`, in the order in which they lie in the tensor: outermost first.
    pub(crate) fn storage_order(&self, shape: &[usize]) -> Vec<usize> {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        let finest_stride = |step: Step| {
            let along = self.then(&Self::new(0, [step]))?;
            Some(along.steps.iter().map(storage_rank).min().unwrap_or(usize::MAX))
        };
        if let Some(strides) = dense_steps(shape).into_iter().map(finest_stride).collect::<Option<Vec<_>>>() {
            order.sort_by_key(|&axis| Reverse(strides[axis]));
        }
        order
    }

    /// The shape and the order of axes, if all that it does is to transpose consecutive values.
    pub fn as_transposition(&self) -> Option<(Vec<usize>, Vec<usize>)> {
        let mut stored: Vec<usize> = (0..self.steps.len()).collect();
        stored.sort_by_key(|&axis| Reverse(self.steps[axis].stride));
        let shape: Vec<usize> = stored.iter().map(|&axis| self.steps[axis].count).collect();
        let order = inverse(&stored);
        (Self::transposition(&shape, &order).steps == self.steps).then_some((shape, order))
    }

    /// The same values in the order in which they are stored, and the view that puts those back in this one's order.
    pub(crate) fn in_storage_order(&self) -> (Self, Self) {
        let mut order: Vec<usize> = (0..self.steps.len()).collect();
        order.sort_by_key(|&axis| Reverse(storage_rank(&self.steps[axis])));
        let steps = permuted(&self.steps, &order);
        let counts: Vec<usize> = steps.iter().map(|step| step.count).collect();
        (Self::new(self.start, steps), Self::transposition(&counts, &inverse(&order)))
    }
}

/// An axis that only repeats counts as the outermost.
fn storage_rank(step: &Step) -> usize {
    if step.stride == 0 { usize::MAX } else { step.stride.unsigned_abs() }
}
