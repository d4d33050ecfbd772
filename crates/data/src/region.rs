//! Parts of an image, which may begin and end between pixels.

#[derive(Clone, Copy)]
pub struct Region {
    pub across: Span,
    pub down: Span,
}

/// A part of one axis, in pixels.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: f64,
    pub len: f64,
}
