//! Validation images that are among the training images, as they are or changed.
//!
//! The network's features and the colours nominate a few training images, and laying those over the image decides.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use anyhow::{Result, ensure};
use dawnwatch_core::config::InputShape;
use dawnwatch_kernels::Precision;
use dawnwatch_report::audit_page::Kind;
use dawnwatch_storage::locked;
use rayon::prelude::*;

use super::parts::Image;
use super::pass::Pass;
use super::search::{Descriptor, Search};
use super::signature::Signature;
use super::sketch::{Overlay, Sketch};
use super::whitening::{Whitening, folded};

/// For the features, the layout and the palette: the floor of each whitening, and its weight.
const FLOORS: [f64; 3] = [0.05, 0.2, 0.01];
const WEIGHTS: [f32; 3] = [1.0, 0.7, 0.7];
const NOMINEES: usize = 6;
/// By the colours alone, in case the network has learnt little.
const NOMINEES_BY_COLOURS: usize = 2;
/// The lowest scores that are taken for a copy, and that are listed.
const LIKELY: f32 = 0.87;
const LISTED: f32 = 0.75;
/// Only identical images score 1.
const HIGHEST_CANDIDATE: f32 = 0.9999;

type Descriptors = [Vec<f32>; 3];

#[derive(Clone, Copy)]
pub struct Duplicate {
    pub image: usize,
    pub training_image: usize,
    pub kind: Kind,
    pub score: f32,
}

/// What is kept of a validation image.
pub struct Probe {
    index: usize,
    digest: u64,
    sketch: Sketch,
    descriptors: Descriptors,
}

fn descriptors(image: &Image, shape: InputShape, features: &[f32]) -> Descriptors {
    let Signature { layout, palette } = Signature::of(&image.inputs[0], shape);
    [folded(features), layout, palette]
}

impl Probe {
    pub fn of(image: &Image, shape: InputShape, features: &[f32]) -> Self {
        let (sketch, descriptors) = (Sketch::of(&image.inputs[0], shape), descriptors(image, shape, features));
        Self { index: image.index, digest: image.digest, sketch, descriptors }
    }
}

pub struct Finder {
    probes: Vec<Probe>,
    shape: InputShape,
    whitenings: [Whitening; 3],
    search: Search,
    /// For each validation image's digest, the first training image that has it.
    identical: Mutex<HashMap<u64, Option<usize>>>,
}

/// What the search compares.
fn joined(whitenings: &[Whitening; 3], descriptors: &Descriptors) -> Descriptor {
    let [features, layout, palette] =
        [0, 1, 2].map(|part| whitenings[part].direction(&descriptors[part], WEIGHTS[part]));
    [[layout, palette].concat(), features]
}

fn kind(overlay: &Overlay) -> Kind {
    match overlay {
        _ if overlay.correlation < LIKELY => Kind::Similar,
        Overlay { is_mirrored: true, .. } => Kind::Flipped,
        _ if overlay.is_moved() => Kind::Cropped,
        _ => Kind::Reencoded,
    }
}

impl Finder {
    /// The first input of every image has this shape.
    pub fn new(mut probes: Vec<Probe>, shape: InputShape) -> Result<Self> {
        ensure!(!probes.is_empty(), "no validation image can be decoded");
        probes.sort_by_key(|probe| probe.index);
        let whitening = |part: usize| {
            Whitening::of(&Vec::from_iter(probes.iter().map(|probe| &probe.descriptors[part][..])), FLOORS[part])
        };
        let whitenings = [0, 1, 2].map(whitening);
        let joined: Vec<_> =
            probes.par_iter_mut().map(|probe| joined(&whitenings, &std::mem::take(&mut probe.descriptors))).collect();
        Ok(Self {
            // It only nominates, so rounding does no harm.
            search: Search::new(&joined, [NOMINEES_BY_COLOURS, NOMINEES], Precision::fastest()),
            identical: Mutex::new(probes.iter().map(|probe| (probe.digest, None)).collect()),
            whitenings,
            probes,
            shape,
        })
    }

    pub fn offer<'a>(&self, images: &[Image], features: impl Iterator<Item = &'a [f32]>) {
        let of_image = |(image, features)| joined(&self.whitenings, &descriptors(image, self.shape, features));
        let indices = Vec::from_iter(images.iter().map(|image| image.index));
        self.search.offer(&indices, &Vec::from_iter(images.iter().zip(features).map(of_image)));
        let mut identical = locked(&self.identical);
        for image in images {
            if let Some(first) = identical.get_mut(&image.digest) {
                *first = Some(first.map_or(image.index, |first| first.min(image.index)));
            }
        }
    }

    /// Reads the nominees again through `pass`. The surest come first.
    pub fn finish(self, pass: &Pass) -> Result<Vec<Duplicate>> {
        let Self { probes, shape, search, identical, .. } = self;
        let (neighbours, identical) = (search.into_neighbours(), locked(&identical));
        let as_identical = |probe: &Probe| {
            Some(Duplicate {
                image: probe.index,
                training_image: identical[&probe.digest]?,
                kind: Kind::Identical,
                score: 1.0,
            })
        };
        let best = Vec::from_iter(probes.iter().map(as_identical));
        let mut nominations = BTreeMap::<usize, Vec<usize>>::new();
        for place in (0..probes.len()).filter(|&place| best[place].is_none()) {
            for nominee in neighbours.iter().flat_map(|of_search| &of_search[place]) {
                let by = nominations.entry(nominee.index as usize).or_default();
                by.extend((by.last() != Some(&place)).then_some(place));
            }
        }

        let best = Mutex::new(best);
        pass.run(&Vec::from_iter(nominations.keys().copied()), &|images| {
            for image in images {
                let details = Sketch::of(&image.inputs[0], shape).details();
                for &place in &nominations[&image.index] {
                    let overlay = probes[place].sketch.details().overlay(&details);
                    let score = overlay.correlation.min(HIGHEST_CANDIDATE);
                    let found = Duplicate {
                        image: probes[place].index,
                        training_image: image.index,
                        kind: kind(&overlay),
                        score,
                    };
                    let earlier = &mut locked(&best)[place];
                    if score >= LISTED && earlier.is_none_or(|it| (score, it.training_image) > (it.score, image.index))
                    {
                        *earlier = Some(found);
                    }
                }
            }
            Ok(())
        })?;
        let mut found = Vec::from_iter(locked(&best).iter().flatten().copied());
        found.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(found)
    }
}
