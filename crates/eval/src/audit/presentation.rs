//! An audit's findings as tables, sentences and a page.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_report::Pictures;
use dawnwatch_report::audit_page::{Class, Figure, Kind, Page, Pair, Suspects};
use rayon::prelude::*;

use super::duplicates::Duplicate;
use super::labels::Suspicion;
use super::parts::{Part, Parts};
use super::tables::{table, text_cell};
use super::{training, validation};
use crate::scored_run::ScoredRun;
use crate::scoring::image_cell;

const SUSPECTS_SHOWN: usize = 120;
const PAIRS_SHOWN: usize = 120;
/// About 15 MB. Further mistakes are listed by name.
const MISTAKES_PICTURED: usize = 5000;

pub struct Audit<'a> {
    pub run: &'a ScoredRun<'a>,
    pub validation: validation::Findings,
    /// Or why the training images cannot be had.
    pub training: Result<(Parts, training::Findings), String>,
    /// The validation images, where there are no parts.
    pub pictures: Option<Pictures>,
}

/// A training image by its index, or a validation image by its row among the answers.
#[derive(Clone, Copy, PartialEq)]
enum Image {
    Validation(usize),
    Training(usize),
}

impl Audit<'_> {
    fn training_part(&self) -> Option<&Part> {
        self.training.as_ref().ok().map(|(parts, _)| &parts.training)
    }

    fn duplicates(&self) -> &[Duplicate] {
        self.training.as_ref().map_or(&[], |(_, findings)| &findings.duplicates)
    }

    fn name(&self, image: Image) -> String {
        match image {
            Image::Validation(row) => self.validation.logits.images[row].clone(),
            Image::Training(index) => self.training_part().map(|part| part.name(index)).unwrap_or_default(),
        }
    }

    fn suspicion(&self, image: Image) -> &Suspicion {
        match (image, &self.training) {
            (Image::Training(index), Ok((_, findings))) => &findings.labels[index],
            (Image::Validation(row) | Image::Training(row), _) => &self.validation.labels[row],
        }
    }

    fn classes(&self, classes: impl IntoIterator<Item = usize>) -> String {
        let name = |class: usize| self.run.classes.get(class).cloned().unwrap_or_else(|| class.to_string());
        Vec::from_iter(classes.into_iter().map(name)).join(", ")
    }

    fn named(&self, classes: &[u32]) -> String {
        self.classes(classes.iter().map(|&class| class as usize))
    }

    /// Of the images that have a score, the most suspect first.
    fn ranked(&self) -> Vec<(Image, f64)> {
        let of_validation = (0..self.validation.labels.len()).map(Image::Validation);
        let all = of_validation.chain((0..self.training_part().map_or(0, Part::len)).map(Image::Training));
        let mut ranked = Vec::from_iter(all.filter_map(|image| Some((image, self.suspicion(image).score?))));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked
    }

    pub fn labels_table(&self) -> Result<Vec<u8>> {
        let row = |(image, score): (Image, f64)| {
            let (it, part) =
                (self.suspicion(image), if let Image::Training(_) = image { "training" } else { "validation" });
            let [label, suggested] = [&it.classes, &it.suggested].map(|it| text_cell(self.named(it)));
            [part.to_owned(), image_cell(&self.name(image)), label, suggested, format!("{score:.6}")]
        };
        table(["part", "image", "label", "suggested", "score"], self.ranked().into_iter().map(row))
    }

    /// `None` if nothing was compared.
    pub fn duplicates_table(&self) -> Result<Option<Vec<u8>>> {
        let Ok((Parts { training, validation }, findings)) = &self.training else { return Ok(None) };
        let row = |it: &Duplicate| {
            let [image, other] =
                [validation.name(it.image), training.name(it.training_image)].map(|name| image_cell(&name));
            [image, other, it.kind.name().to_owned(), format!("{:.4}", it.score)]
        };
        table(["image", "training_image", "kind", "score"], findings.duplicates.iter().map(row)).map(Some)
    }

    fn labels_sentence(&self, part: &str, labels: &[Suspicion], checkpoints: usize) -> String {
        let (doubted, judged) =
            (labels.iter().filter(|it| it.is_doubted()).count(), labels.iter().filter_map(|it| it.score).count());
        let judges = counted(checkpoints, "checkpoint");
        format!("Labels: {doubted} of {judged} {part} images look more like another class, to {judges}.")
    }

    fn duplicates_sentences(&self) -> Vec<String> {
        let of_kinds = |is_wanted: fn(Kind) -> bool| -> HashSet<usize> {
            self.duplicates().iter().filter(|it| is_wanted(it.kind)).map(|it| it.image).collect()
        };
        let (identical, copies) = (of_kinds(|kind| kind == Kind::Identical), of_kinds(|kind| kind != Kind::Similar));
        if copies.is_empty() {
            return vec!["Duplicates: no validation image looks like a copy of a training image.".to_owned()];
        }
        let (metric, images, changed) = (self.run.metric, self.validation.labels.len(), copies.len() - identical.len());
        let without =
            |left_out| self.validation.value_without(metric, left_out).map_or("undefined".into(), |it| metric.show(it));
        let nothing = HashSet::new();
        let mut scores = vec![format!("{} with every image", without(&nothing))];
        scores.extend((!identical.is_empty()).then(|| format!("{} without the identical ones", without(&identical))));
        scores.extend((changed > 0).then(|| format!("{} without all {}", without(&copies), copies.len())));
        vec![
            format!(
                "Duplicates: of {images} validation images, {} identical to a training image, and {changed} more may be changed copies.",
                if identical.len() == 1 { "1 is".to_owned() } else { format!("{} are", identical.len()) }
            ),
            format!("At epoch {}, the {metric} is {}.", format_epoch(self.validation.row.epoch), scores.join(", ")),
        ]
    }

    pub fn sentences(&self) -> Vec<String> {
        let mut sentences =
            vec![self.labels_sentence("validation", &self.validation.labels, self.validation.checkpoints)];
        match &self.training {
            Ok((parts, findings)) => {
                sentences.push(self.labels_sentence("training", &findings.labels, findings.judges));
                let unread = findings.labels.iter().filter(|it| it.score.is_none()).count();
                sentences.extend(
                    (unread > 0)
                        .then(|| format!("{} could not be decoded or judged.", counted(unread, "training image"))),
                );
                sentences.extend(self.duplicates_sentences());
                if matches!(&parts.training, Part::Script(images) if images.is_random) {
                    sentences.push(
                        "The script's training set changes its images at random, so copies may be missed.".into(),
                    );
                }
            }
            Err(cause) => sentences.push(format!(
                "Only the validation labels were audited, because the training images cannot be had: {cause}."
            )),
        }
        sentences
    }

    fn figure(&self, image: Image, is_pictured: bool, other: String) -> Figure {
        let picture = || match (image, &self.training) {
            (Image::Training(index), _) => self.training_part()?.thumbnail(index),
            (Image::Validation(row), Ok((parts, _))) => {
                parts.validation.thumbnail(self.validation.logits.answers.index(row))
            }
            (Image::Validation(_), Err(_)) => self.pictures.as_ref()?.thumbnail(&self.name(image)),
        };
        let label = self.named(&self.suspicion(image).classes);
        Figure { name: self.name(image), picture: is_pictured.then(picture).flatten(), label, other }
    }

    fn suspects(&self, part: &'static str, is_of_part: fn(Image) -> bool, ranked: &[(Image, f64)]) -> Suspects {
        let images = ranked.iter().map(|&(image, _)| image);
        let doubted = Vec::from_iter(images.filter(|&image| is_of_part(image) && self.suspicion(image).is_doubted()));
        let shown = &doubted[..doubted.len().min(SUSPECTS_SHOWN)];
        let figure = |&image: &Image| self.figure(image, true, self.named(&self.suspicion(image).suggested));
        Suspects { part, figures: shown.par_iter().map(figure).collect(), unlisted: doubted.len() - shown.len() }
    }

    fn pairs(&self) -> Vec<Pair> {
        let answers = &self.validation.logits.answers;
        let rows = BTreeMap::from_iter((0..answers.len()).map(|row| (answers.index(row), row)));
        let pair = |it: &Duplicate| {
            let images = [Image::Validation(*rows.get(&it.image)?), Image::Training(it.training_image)];
            Some(Pair {
                figures: images.map(|image| self.figure(image, true, String::new())),
                kind: it.kind,
                score: it.score,
            })
        };
        self.duplicates().par_iter().take(PAIRS_SHOWN).filter_map(pair).collect()
    }

    /// By their labels, the surest first.
    fn mistakes(&self) -> Vec<Class> {
        let answers = &self.validation.logits.answers;
        let mut wrong =
            Vec::from_iter((0..answers.len()).filter(|&row| !answers.labels(row).eq(answers.predicted(row))));
        wrong.sort_by(|&a, &b| answers.loss(b).total_cmp(&answers.loss(a)));
        let figure = |(rank, &row): (usize, &usize)| {
            (row, self.figure(Image::Validation(row), rank < MISTAKES_PICTURED, self.classes(answers.predicted(row))))
        };
        let mut classes = BTreeMap::<Vec<usize>, Class>::new();
        for row in 0..answers.len() {
            let new = || Class { name: self.classes(answers.labels(row)), images: 0, mistakes: Vec::new() };
            classes.entry(answers.labels(row).collect()).or_insert_with(new).images += 1;
        }
        for (row, figure) in wrong.par_iter().enumerate().map(figure).collect::<Vec<_>>() {
            classes.entry(answers.labels(row).collect()).and_modify(|class| class.mistakes.push(figure));
        }
        classes.into_values().filter(|class| !class.mistakes.is_empty()).collect()
    }

    pub fn page(&self) -> Page {
        let ranked = self.ranked();
        let pairs = self.pairs();
        Page {
            path: self.run.model_dir.locate(""),
            epoch: format_epoch(self.validation.row.epoch),
            sentences: self.sentences(),
            suspects: vec![
                self.suspects("validation", |image| matches!(image, Image::Validation(_)), &ranked),
                self.suspects("training", |image| matches!(image, Image::Training(_)), &ranked),
            ],
            unlisted_pairs: self.duplicates().len() - pairs.len(),
            pairs,
            classes: self.mistakes(),
        }
    }
}
