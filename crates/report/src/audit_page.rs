//! The audit's page. It has the user's images and the names of their files, so it is private.

use askama::Template;

pub use super::phrases::printable;
use super::seal;

#[derive(Template)]
#[template(path = "report/audit.html")]
pub struct Page {
    pub path: String,
    /// Of the checkpoint whose mistakes are shown.
    pub epoch: String,
    pub sentences: Vec<String>,
    pub suspects: Vec<Suspects>,
    pub pairs: Vec<Pair>,
    pub unlisted_pairs: usize,
    pub classes: Vec<Class>,
}

pub struct Figure {
    pub name: String,
    /// A JPEG file, in base 64.
    pub picture: Option<String>,
    pub label: String,
    /// What it is taken for.
    pub other: String,
}

pub struct Suspects {
    pub part: &'static str,
    pub figures: Vec<Figure>,
    pub unlisted: usize,
}

/// A validation image, and a training image.
pub struct Pair {
    pub figures: [Figure; 2],
    pub kind: Kind,
    pub score: f32,
}

/// How one image follows from another. Only the first is certain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Identical,
    Reencoded,
    Cropped,
    Flipped,
    Similar,
}

pub struct Class {
    pub name: String,
    pub images: usize,
    pub mistakes: Vec<Figure>,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Identical => "identical",
            Self::Reencoded => "re-encoded",
            Self::Cropped => "cropped",
            Self::Flipped => "flipped",
            Self::Similar => "similar",
        }
    }
}

pub fn render(page: Page) -> Vec<u8> {
    let lines = Vec::from_iter(page.to_string().lines().map(printable));
    seal::sealed((lines.join("\n") + "\n").into_bytes())
}
