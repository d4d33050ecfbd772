//! How suspect each image's label is, from what several checkpoints say of it. No I/O.

use dawnwatch_core::run::tally::Tally;
use dawnwatch_metrics::{Answer, Marking, Prediction};

/// The lead in probability finds labels of a similar class best, and the lead in logits those of any class.
const WEIGHT_OF_PROBABILITY: f64 = 3.0;
/// So that one wild logit, such as a mask's, does not outvote every other checkpoint.
const LARGEST_MARGIN: f64 = 30.0;

/// What one checkpoint says of one image.
#[derive(Clone)]
struct Opinion {
    /// Above zero if it prefers something else to the label. For a set of classes, it is the loss.
    doubt: f32,
    rival: Box<[u32]>,
    /// The rival's probability.
    support: f32,
}

/// The checkpoints' opinions on the images of one part.
pub struct Panel {
    labels: Vec<Box<[u32]>>,
    /// For each checkpoint, and each image.
    opinions: Vec<Vec<Option<Opinion>>>,
}

#[derive(Clone, Default)]
pub struct Suspicion {
    pub classes: Box<[u32]>,
    pub suggested: Box<[u32]>,
    /// The higher, the more suspect. `None` if no checkpoint has an opinion.
    pub score: Option<f64>,
}

impl Suspicion {
    /// Whether the checkpoints, taken together, prefer something else.
    pub fn is_doubted(&self) -> bool {
        self.score.is_some_and(|score| score > 0.0) && self.suggested != self.classes
    }
}

impl Panel {
    pub fn new(checkpoints: usize, images: usize) -> Self {
        Self { labels: vec![Box::default(); images], opinions: vec![vec![None; images]; checkpoints] }
    }

    pub fn add(&mut self, checkpoint: usize, image: usize, answer: &Answer) {
        match answer {
            Answer::One(prediction) => self.add_prediction(checkpoint, image, prediction),
            Answer::Several(marking) => self.add_marking(checkpoint, image, marking),
        }
    }

    pub fn add_prediction(&mut self, checkpoint: usize, image: usize, prediction: &Prediction) {
        self.labels[image] = [prediction.label as u32].into();
        let Some(&(rival, logit)) = prediction.top.iter().find(|&&(class, _)| class != prediction.label) else {
            return;
        };
        let [own, support] = [prediction.label_logit, logit].map(|logit| prediction.probability_at(logit));
        let doubt =
            (-prediction.margin()).clamp(-LARGEST_MARGIN, LARGEST_MARGIN) + WEIGHT_OF_PROBABILITY * (support - own);
        self.opinions[checkpoint][image] =
            Some(Opinion { doubt: doubt as f32, rival: [rival as u32].into(), support: support as f32 });
    }

    pub fn add_marking(&mut self, checkpoint: usize, image: usize, marking: &Marking) {
        self.labels[image] = marking.labels[..].into();
        let opinion = Opinion {
            doubt: marking.loss.min(LARGEST_MARGIN) as f32,
            rival: marking.predicted[..].into(),
            support: 1.0,
        };
        self.opinions[checkpoint][image] = Some(opinion).filter(|_| !marking.loss.is_nan());
    }

    /// A checkpoint counts for more the less it errs on the validation images, whose tally it has. It counts for less
    /// once it errs less on these images than on those, since it has then learnt their labels by heart, wrong ones too.
    fn weight(&self, checkpoint: usize, validation: &Tally) -> f64 {
        let opinions = self.opinions[checkpoint].iter().flatten();
        let (count, images) = (opinions.clone().count() as f64, validation.images as f64);
        let (here, there) = match validation.problem().is_single_label() {
            true => (
                opinions.filter(|it| it.doubt > 0.0).count() as f64,
                images * (1.0 - validation.accuracies()[0] / 100.0),
            ),
            false => (opinions.map(|it| f64::from(it.doubt)).sum(), images * validation.loss.unwrap_or(1.0)),
        };
        // Half a mistake more, so that neither is zero.
        let (here, there) = ((here + 0.5) / (count + 1.0), (there + 0.5) / (images + 1.0));
        (here / there).min(1.0).sqrt() / there.powi(2)
    }

    /// For each image. `validation` has each checkpoint's tally.
    pub fn conclude<'a>(self, validation: impl Iterator<Item = &'a Tally>) -> Vec<Suspicion> {
        let weights = Vec::from_iter(validation.enumerate().map(|(checkpoint, tally)| self.weight(checkpoint, tally)));
        let suspicion = |(image, classes): (usize, Box<[u32]>)| {
            let heard =
                self.opinions.iter().zip(&weights).filter_map(|(all, &weight)| Some((all[image].as_ref()?, weight)));
            let support = |rival: &[u32]| -> f64 {
                heard
                    .clone()
                    .filter(|(it, _)| *it.rival == *rival)
                    .map(|(it, weight)| weight * f64::from(it.support))
                    .sum()
            };
            let suggested = heard.clone().map(|(it, _)| &it.rival).max_by(|a, b| support(a).total_cmp(&support(b)));
            let total: f64 = heard.clone().map(|(it, weight)| weight * f64::from(it.doubt)).sum();
            let score = suggested.map(|_| total / heard.clone().map(|(_, weight)| weight).sum::<f64>());
            Suspicion { classes, suggested: suggested.cloned().unwrap_or_default(), score }
        };
        self.labels.into_iter().enumerate().map(suspicion).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_knows_every_label_by_heart_hides_no_wrong_one() {
        let (images, is_wrong) = (2000, |image: usize| image.is_multiple_of(10));
        let mut panel = Panel::new(3, images);
        for image in 0..images {
            let early = if is_wrong(image) { [0.0, 1.0, 3.0] } else { [3.0, 1.0, 0.0] };
            panel.add_prediction(0, image, &Prediction::new(image, 0, &early));
            panel.add_prediction(1, image, &Prediction::new(image, 0, &[9.0, 1.0, 0.0]));
            panel.add_prediction(2, image, &Prediction::new(image, 0, &[f32::NAN; 3]));
        }
        let tallies = [850, 900, 0].map(|top1_correct| Tally {
            images: 1000,
            top1_correct: Some(top1_correct),
            ..Tally::default()
        });
        for (image, found) in panel.conclude(tallies.iter()).into_iter().enumerate() {
            assert_eq!((found.is_doubted(), found.suggested[0] == 2), (is_wrong(image), is_wrong(image)));
        }
    }
}
