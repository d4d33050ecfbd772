//! A verdict in words.

use dawnwatch_core::progress::counted;
use dawnwatch_metrics::{Difference, Metric, Unit};

use super::judging::{Finding, Recipe, Verdict};
use super::pair::Pair;
use crate::run::Run;

/// `3.00 points of top-1`, counted toward the better side.
fn margin(value: f64, metric: Metric) -> String {
    let size = format!("{:.*}", metric.unit().decimals(), 0.0 - metric.badness(value));
    if metric.unit() == Unit::Percent { format!("{size} points of {metric}") } else { format!("{size} in {metric}") }
}

/// `(95% interval -2.61 to 8.57, p = 0.34)`.
fn evidence(difference: &Difference, metric: Metric) -> String {
    let [a, b] = difference.interval.map(|end| 0.0 - metric.badness(end));
    let p = match difference.p {
        ..0.001 => "p < 0.001".to_owned(),
        p @ ..0.1 => format!("p = {p:.3}"),
        p => format!("p = {p:.2}"),
    };
    format!("(95% interval {:.2$} to {:.2$}, {p})", a.min(b), a.max(b), metric.unit().decimals())
}

fn seeds(leader: &Recipe, rival: &Recipe) -> String {
    let shared = leader.image_sets().into_iter().filter(|&images| rival.on(images).next().is_some()).count();
    match (leader.seeds.len(), rival.seeds.len()) {
        _ if shared > 1 => format!("{shared} folds"),
        (own, others) if own == others => format!("{own} seeds each"),
        (own, others) => format!("{own} seeds against {others}"),
    }
}

impl Verdict {
    /// The first is the verdict itself.
    pub fn sentences(&self, runs: &[Run]) -> Vec<String> {
        let Self { metric, leader, .. } = self;
        let mut sentences = match &self.finding {
            Finding::Recipes { rival, difference } => vec![self.of_recipes(rival, difference.as_ref())],
            Finding::Checkpoints { rival } => {
                let seeds = if rival.seeds.len() == 1 { "each".to_owned() } else { format!("of {}", leader.name) };
                let caveat = format!("With one seed {seeds}, this ranks the checkpoints and not the recipes.");
                vec![self.of_checkpoints(rival, runs), caveat]
            }
            Finding::OneRecipe => {
                let (count, mean) = (leader.seeds.len(), leader.mean());
                let squares = leader.seeds.iter().map(|seed| (seed.value - mean).powi(2)).sum::<f64>();
                let spread = format!(
                    "By their records, these {count} runs differ only in their seed or fold: their best {metric} averages {}, with a \
                     standard deviation of {:.*}.",
                    metric.show(mean),
                    metric.unit().decimals(),
                    (squares / (count - 1) as f64).sqrt()
                );
                let of_pair =
                    self.pair.as_ref().map(|pair| format!("Of two on the same images, {}.", self.lead(pair, runs)));
                [spread].into_iter().chain(of_pair).collect()
            }
            Finding::Incomparable if runs.iter().any(|run| run.state.is_none()) => {
                vec!["There is no verdict, because a results file does not say which images it got right.".to_owned()]
            }
            Finding::Incomparable => {
                vec!["There is no verdict, because these runs were scored on different images.".to_owned()]
            }
        };
        sentences.extend(self.terms.clone());
        if self.left_out > 0 && self.compared > 1 {
            let runs = counted(self.left_out, "run");
            sentences.push(format!("This leaves out {runs} not known to be scored on the same images."));
        }
        sentences.extend(self.is_provisional.then(|| "Some runs are still training, so this may change.".to_owned()));
        sentences
    }

    fn of_recipes(&self, rival: &Recipe, difference: Option<&Difference>) -> String {
        let Self { metric, leader, compared, .. } = self;
        let opening = match (self.is_clear, compared) {
            (true, 2) => format!("{} is the better recipe: it", leader.name),
            (true, _) => format!("{} is the best of {compared} recipes: it", leader.name),
            (false, 2) => format!("Neither recipe is clearly better: {}", leader.name),
            (false, _) => format!("None of {compared} recipes is clearly the best: {}", leader.name),
        };
        let (value, evidence) = match difference {
            Some(difference) => (difference.value, evidence(difference, *metric)),
            None => (leader.mean() - rival.mean(), "(which show no spread to judge that by)".to_owned()),
        };
        let closest = if *compared > 2 { format!("its closest rival, {},", rival.name) } else { rival.name.clone() };
        format!(
            "{opening} leads {closest} by {} on average over {} {evidence}.",
            margin(value, *metric),
            seeds(leader, rival)
        )
    }

    fn of_checkpoints(&self, rival: &Recipe, runs: &[Run]) -> String {
        let (name, count) = (&self.leader.name, self.on_leaders_images.len());
        let Some(pair) = &self.pair else {
            let lead = margin(self.leader.mean() - rival.seeds[0].value, self.metric);
            return format!(
                "There is no verdict: {name} leads {} by {lead}, but they have no logits to pair. `dawnwatch eval \
                 --rescore` adds those.",
                rival.name
            );
        };
        let is_only_picked = pair.difference.is_some_and(|it| it.favours_first(self.metric, 1)) && !self.is_clear;
        let allowance =
            if is_only_picked { format!(", which chance can explain among {count} runs") } else { String::new() };
        let opening = match (self.is_clear, count) {
            (true, 2) => "One checkpoint is clearly better".to_owned(),
            (true, _) => format!("One of {count} runs has clearly the best checkpoint"),
            (false, 2) => "Neither checkpoint is clearly better".to_owned(),
            (false, _) => format!("None of {count} runs has clearly the best checkpoint"),
        };
        format!("{opening}: {}{allowance}.", self.lead(pair, runs))
    }

    fn lead(&self, pair: &Pair, runs: &[Run]) -> String {
        let [first, second] = pair.runs.map(|run| &runs[run].names.title);
        let images = format!("on the same {}", counted(pair.images(), "image"));
        match &pair.difference {
            Some(difference) if difference.value == 0.0 => {
                format!("{first} ties with {second} {images} {}", evidence(difference, self.metric))
            }
            Some(difference) => {
                let (margin, evidence) = (margin(difference.value, self.metric), evidence(difference, self.metric));
                format!("{first} leads {second} by {margin} {images} {evidence}")
            }
            None => format!("{first} and {second} cannot be told apart by their stored logits {images}"),
        }
    }
}
