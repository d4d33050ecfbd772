//! Tensors of a network for grey images, or with one logit, as those of an equal network for RGB and two classes.

use dawnwatch_core::config::LUMA;

#[derive(Clone, Copy)]
pub enum Widening {
    None,
    /// The first kernel takes one channel. Shared out between three, it makes the image grey itself.
    OneChannel,
    /// The last layer gives one logit. A softmax over zero and that logit is its sigmoid.
    OneLogit,
}

impl Widening {
    /// The shape that the file must have, for a tensor that is to have `shape`.
    pub fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        let mut stored = shape.to_vec();
        match self {
            Self::None => {}
            Self::OneChannel => stored[1] = 1,
            Self::OneLogit => stored[0] = 1,
        }
        stored
    }

    pub fn apply(self, values: Vec<f32>, shape: &[usize]) -> Vec<f32> {
        match self {
            Self::None => values,
            Self::OneChannel => {
                let filters = values.chunks(shape[2..].iter().product());
                let shared_out =
                    filters.flat_map(|filter| LUMA.map(|share| filter.iter().map(move |value| share * value)));
                shared_out.flatten().collect()
            }
            Self::OneLogit => [vec![0.0; values.len()], values].concat(),
        }
    }
}
