//! What a network said of one image.

/// How many of an image's highest logits are kept, whatever else is.
pub const TOP: usize = 5;

/// Not the round number, which some networks give themselves.
const MASKED: f32 = (-1e9f32).next_down();

/// Networks mask a class with minus infinity. This keeps it last, and keeps it from being taken for an overflow.
pub fn unmasked(logit: f32) -> f32 {
    if logit == f32::NEG_INFINITY { MASKED } else { logit }
}

/// Classes and logits, best first. Equal logits rank by class, so a dead network scores chance.
fn highest(logits: &[f32]) -> Vec<(usize, f32)> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Vec::new();
    }
    let mut top: Vec<(usize, f32)> = Vec::with_capacity(TOP + 1);
    for (class, &logit) in logits.iter().enumerate() {
        if top.len() < TOP || logit > top[TOP - 1].1 {
            top.insert(top.partition_point(|&(_, above)| above >= logit), (class, logit));
            top.truncate(TOP);
        }
    }
    top
}

/// For an image that has one class.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// Which validation image.
    pub index: usize,
    pub label: usize,
    /// Classes and logits, best first; empty if any logit is not finite.
    pub top: Vec<(usize, f32)>,
    /// The loss that it would have if the first of `top` were its label.
    pub least_loss: f64,
    pub label_logit: f32,
    pub mean_logit: f64,
}

impl Prediction {
    pub fn new(index: usize, label: usize, logits: &[f32]) -> Self {
        let top = highest(logits);
        // The best class is left out of the sum, so that a probability near one keeps its digits.
        let least_loss = top.first().map_or(f64::NAN, |&(best, highest)| {
            let others = logits[..best].iter().chain(&logits[best + 1..]);
            others.map(|&logit| (f64::from(logit) - f64::from(highest)).exp()).sum::<f64>().ln_1p()
        });
        let mean_logit = logits.iter().copied().map(f64::from).sum::<f64>() / logits.len() as f64;
        Self { index, label, top, least_loss, label_logit: logits[label], mean_logit }
    }

    pub fn predicted(&self) -> Option<usize> {
        self.top.first().map(|&(class, _)| class)
    }

    /// The negative logarithm of the probability that goes with one of its logits.
    pub(crate) fn loss_at(&self, logit: f64) -> f64 {
        self.top.first().map_or(f64::NAN, |&(_, highest)| (f64::from(highest) - logit) + self.least_loss)
    }

    pub fn probability_at(&self, logit: f32) -> f64 {
        (-self.loss_at(logit.into())).exp()
    }

    pub fn loss(&self) -> f64 {
        self.loss_at(if self.label_logit == MASKED { f64::NEG_INFINITY } else { self.label_logit.into() })
    }

    /// The mean of the losses that it would have with each label, which label smoothing mixes in.
    pub fn uniform_loss(&self) -> f64 {
        self.loss_at(self.mean_logit)
    }

    /// By how much the label's logit leads the best of the others. It is negative if the image is missed.
    pub fn margin(&self) -> f64 {
        let rival = self.top.iter().find(|&&(class, _)| class != self.label);
        match rival {
            Some(&(_, logit)) => f64::from(self.label_logit - logit),
            None if self.top.is_empty() => f64::NEG_INFINITY,
            None => f64::INFINITY,
        }
    }

    /// The probability of the predicted class.
    pub fn confidence(&self) -> f64 {
        (-self.least_loss).exp()
    }

    /// The largest magnitude among the leading logits. Rounding errors grow with it.
    pub fn scale(&self) -> f64 {
        /// Networks mask a class with this or less, whatever they compute.
        const HIGHEST_MASK: f32 = -1e4;
        let computed = self.top.iter().filter(|&&(_, logit)| logit > HIGHEST_MASK);
        computed.map(|&(_, logit)| f64::from(logit.abs())).fold(0.0, f64::max)
    }

    /// 1 or 0 for whether the label is first, and the same for whether it is among the first five.
    pub fn hits(&self) -> [u64; 2] {
        let rank = self.top.iter().position(|&(class, _)| class == self.label);
        [rank == Some(0), rank.is_some()].map(u64::from)
    }
}

/// For an image that may have any number of classes. Both lists are in rising order.
#[derive(Clone, Debug, PartialEq)]
pub struct Marking {
    pub index: usize,
    pub labels: Vec<u32>,
    pub predicted: Vec<u32>,
    /// As in [`Prediction`].
    pub top: Vec<(usize, f32)>,
    /// The binary cross-entropy, as a mean over the classes.
    pub loss: f64,
}

impl Marking {
    /// A class is predicted if its probability is at least `threshold`.
    pub fn new(index: usize, labels: &[usize], logits: &[f32], threshold: f64) -> Self {
        let least_logit = (threshold / (1.0 - threshold)).ln();
        let predicted = (0..).zip(logits).filter(|&(_, &logit)| f64::from(logit) >= least_logit);
        let mut predicted: Vec<u32> = predicted.map(|(class, _)| class).collect();
        predicted.shrink_to_fit();
        let mut unseen = labels.iter().peekable();
        let loss_of = |(class, &logit): (usize, &f32)| {
            let against = f64::from(if unseen.next_if_eq(&&class).is_some() { -logit } else { logit });
            let against = if against == -f64::from(MASKED) { f64::INFINITY } else { against };
            against.max(0.0) + (-against.abs()).exp().ln_1p()
        };
        let total: f64 = logits.iter().enumerate().map(loss_of).sum();
        let top = highest(logits);
        let loss = if top.is_empty() { f64::NAN } else { total / logits.len() as f64 };
        Self { index, labels: labels.iter().map(|&class| class as u32).collect(), predicted, top, loss }
    }

    /// The classes that it has, and that were predicted.
    pub fn found(&self) -> impl Iterator<Item = u32> {
        self.labels.iter().copied().filter(|class| self.predicted.binary_search(class).is_ok())
    }

    /// Zero for an image with no class and no prediction, as in scikit-learn and timm.
    pub fn f1(&self) -> f64 {
        2.0 * self.found().count() as f64 / (self.labels.len() + self.predicted.len()).max(1) as f64
    }
}
