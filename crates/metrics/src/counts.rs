//! The totals of a confusion matrix, and the metrics that need no more. Their definitions are scikit-learn's.

use crate::answers::Answers;

#[derive(Clone, Copy, Debug, Default)]
pub struct ClassCounts {
    pub images: f64,
    pub predicted: f64,
    pub correct: f64,
}

impl ClassCounts {
    fn f1(&self) -> f64 {
        2.0 * self.correct / (self.images + self.predicted).max(1.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// With one class for each image, only the classes that some image has or is given.
    pub classes: Vec<ClassCounts>,
    /// Each class's place in that list.
    places: Vec<usize>,
    is_multi_label: bool,
    images: f64,
    /// Between the places of the labels and of the predictions.
    squared_distance: f64,
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    ratio(sum, count)
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

impl Counts {
    pub fn of(answers: &Answers, rows: &[usize]) -> Self {
        let is_multi_label = !answers.problem().is_single_label();
        let mut is_seen = vec![is_multi_label; answers.classes];
        for &row in rows {
            answers.labels(row).chain(answers.predicted(row)).for_each(|class| is_seen[class] = true);
        }
        let (mut places, mut count) = (Vec::with_capacity(answers.classes), 0);
        for is_seen in is_seen {
            places.push(count);
            count += usize::from(is_seen);
        }
        let classes = vec![ClassCounts::default(); count];
        let mut counts = Self { classes, places, is_multi_label, ..Self::default() };
        rows.iter().for_each(|&row| counts.add(answers, row, 1.0));
        counts
    }

    /// A `weight` of -1 takes the image out again.
    pub fn add(&mut self, answers: &Answers, row: usize, weight: f64) {
        self.images += weight;
        answers.labels(row).for_each(|class| self.classes[self.places[class]].images += weight);
        answers.predicted(row).for_each(|class| self.classes[self.places[class]].predicted += weight);
        if self.is_multi_label {
            answers.markings[row].found().for_each(|class| self.classes[class as usize].correct += weight);
        } else if let Some(predicted) = answers.predictions[row].predicted() {
            let [label, predicted] = [answers.predictions[row].label, predicted].map(|class| self.places[class]);
            self.classes[label].correct += if label == predicted { weight } else { 0.0 };
            self.squared_distance += weight * (label as f64 - predicted as f64).powi(2);
        }
    }

    fn sum(&self, of_class: impl Fn(&ClassCounts) -> f64) -> f64 {
        self.classes.iter().map(of_class).sum()
    }

    /// Those that a macro average is over.
    fn averaged(&self) -> impl Iterator<Item = &ClassCounts> {
        self.classes.iter().filter(|class| self.is_multi_label || class.images + class.predicted > 0.0)
    }

    pub fn balanced_accuracy(&self) -> Option<f64> {
        mean(self.classes.iter().filter_map(|class| ratio(class.correct, class.images)))
    }

    pub fn precision_macro(&self) -> Option<f64> {
        mean(self.averaged().map(|class| class.correct / class.predicted.max(1.0)))
    }

    pub fn f1_macro(&self) -> Option<f64> {
        mean(self.averaged().map(ClassCounts::f1))
    }

    pub fn f1_weighted(&self) -> Option<f64> {
        ratio(self.sum(|class| class.images * class.f1()), self.sum(|class| class.images))
    }

    pub fn f1_micro(&self) -> Option<f64> {
        ratio(2.0 * self.sum(|class| class.correct), self.sum(|class| class.images + class.predicted))
    }

    pub fn kappa_quadratic(&self) -> Option<f64> {
        let [mut predicted, mut squares, mut label_sum, mut predicted_sum] = [0.0; 4];
        for (place, class) in self.classes.iter().enumerate() {
            let place = place as f64;
            predicted += class.predicted;
            squares += (class.images + class.predicted) * place * place;
            label_sum += class.images * place;
            predicted_sum += class.predicted * place;
        }
        let by_chance = squares - 2.0 * label_sum * predicted_sum / self.images;
        // An image without a prediction has no distance.
        Some(1.0 - ratio(self.squared_distance, by_chance).filter(|_| predicted == self.images)?)
    }

    pub fn mcc(&self) -> Option<f64> {
        let [mut correct, mut unanswered, mut shared, mut labels, mut predictions] = [0.0, self.images, 0.0, 0.0, 0.0];
        for class in &self.classes {
            correct += class.correct;
            unanswered -= class.predicted;
            shared += class.images * class.predicted;
            labels += class.images.powi(2);
            predictions += class.predicted.powi(2);
        }
        let pairs = self.images.powi(2);
        ratio(correct * self.images - shared, ((pairs - labels) * (pairs - predictions - unanswered.powi(2))).sqrt())
    }
}
