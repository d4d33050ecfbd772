//! Parts of an image, which may begin and end between pixels.

/// A part of an image, in pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub left: f64,
    pub top: f64,
    pub width: f64,
    pub height: f64,
}

/// A part of one axis, in pixels.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: f64,
    pub len: f64,
}

impl Region {
    pub fn across(self) -> Span {
        Span { start: self.left, len: self.width }
    }

    pub fn down(self) -> Span {
        Span { start: self.top, len: self.height }
    }
}
