//! Choosing the leader, and testing it against its rivals.

use dawnwatch_metrics::{Difference, Metric};

use super::pair::Pair;
use crate::criteria::Criteria;
use crate::run::Run;
use crate::source::ImageSet;

/// A set of runs that differ only in their seed or their fold.
#[derive(Clone)]
pub struct Recipe {
    pub name: String,
    /// The best first.
    pub seeds: Vec<Seed>,
}

#[derive(Clone, Copy)]
pub struct Seed {
    pub run: usize,
    /// Of its best checkpoint.
    pub value: f64,
    /// Which of the report's sets of images it was scored on. `None` for a results file.
    images: Option<usize>,
}

pub enum Finding {
    /// The leader against the rival that comes closest, over their seeds. `None` if those show no spread.
    Recipes { rival: Recipe, difference: Option<Difference> },
    /// The leader has one seed, so only its checkpoint can be compared.
    Checkpoints { rival: Recipe },
    /// All the runs are of one recipe.
    OneRecipe,
    /// No two recipes are known to share their images.
    Incomparable,
}

pub struct Verdict {
    pub metric: Metric,
    pub leader: Recipe,
    pub finding: Finding,
    /// Whether the leader is better than every other that was compared, beyond chance.
    pub is_clear: bool,
    /// The best checkpoints of the leader and its rival, if their logits can be paired.
    pub pair: Option<Pair>,
    /// How many recipes share the leader's images, with it.
    pub compared: usize,
    /// The runs that were scored on those.
    pub on_leaders_images: Vec<usize>,
    /// How many runs of other recipes were not.
    pub left_out: usize,
    pub is_provisional: bool,
    /// Which rows were left out because some runs are unfinished.
    pub terms: Option<String>,
}

impl Recipe {
    pub fn mean(&self) -> f64 {
        self.seeds.iter().map(|seed| seed.value).sum::<f64>() / self.seeds.len() as f64
    }

    pub(super) fn on(&self, images: usize) -> impl Iterator<Item = &Seed> {
        self.seeds.iter().filter(move |seed| seed.images == Some(images))
    }

    pub(super) fn image_sets(&self) -> Vec<usize> {
        let mut sets = Vec::from_iter(self.seeds.iter().filter_map(|seed| seed.images));
        sets.sort_unstable();
        sets.dedup();
        sets
    }

    /// Fold by fold if they share several, and otherwise over their seeds.
    fn less(&self, other: &Self) -> Option<Difference> {
        let values = |recipe: &Self, images| Vec::from_iter(recipe.on(images).map(|seed| seed.value));
        let each = self.image_sets().into_iter().map(|images| [values(self, images), values(other, images)]);
        let shared = Vec::from_iter(each.filter(|[_, others]| !others.is_empty()));
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        match &shared[..] {
            [[own, others]] => Difference::of_seeds(own, others),
            folds => Difference::of_pairs(&Vec::from_iter(folds.iter().map(|[own, others]| mean(own) - mean(others)))),
        }
    }
}

/// Those that have the metric, the best first.
fn recipes(runs: &[Run], sets: &[Vec<usize>], metric: Metric, criteria: &Criteria) -> Vec<Recipe> {
    let mut known = Vec::<ImageSet>::new();
    let mut number_of = |images: ImageSet| {
        known.iter().position(|other| *other == images).unwrap_or_else(|| {
            known.push(images);
            known.len() - 1
        })
    };
    let mut recipes = Vec::new();
    for set in sets {
        let seed = |&run: &usize| {
            Some(Seed {
                run,
                value: runs[run].best(criteria)?.value(metric)?,
                images: runs[run].images().map(&mut number_of),
            })
        };
        let mut seeds = Vec::from_iter(set.iter().filter_map(seed));
        seeds.sort_by(|a, b| metric.badness(a.value).total_cmp(&metric.badness(b.value)));
        let Some(names) = seeds.first().map(|seed| &runs[seed.run].names) else { continue };
        let name = match seeds.len() {
            1 => names.title.clone(),
            _ if names.recipe.is_empty() => format!("the recipe of {}", names.folder),
            _ => names.recipe.clone(),
        };
        recipes.push(Recipe { name, seeds });
    }
    recipes.sort_by(|a, b| metric.badness(a.mean()).total_cmp(&metric.badness(b.mean())));
    recipes
}

/// The images that the most recipes were scored on. Of equals, those of the best.
fn usual_images(recipes: &[Recipe]) -> Option<usize> {
    let uses = Vec::from_iter(recipes.iter().flat_map(Recipe::image_sets));
    uses.iter().rev().copied().max_by_key(|images| uses.iter().filter(|other| *other == images).count())
}

/// The leader wins only if it beats every rival at 5%, two-sided. That needs no further allowance for their number,
/// since the more there are, the closer the closest comes (Hung and Fithian, 2019).
fn over_seeds(leader: &Recipe, rivals: &[Recipe], metric: Metric) -> Option<(Finding, bool)> {
    let differences = Vec::from_iter(rivals.iter().map(|rival| (rival, leader.less(rival))));
    let is_clear = differences.iter().all(|(_, it)| it.is_some_and(|it| it.favours_first(metric, 1)));
    let doubt = |it: &Option<Difference>| it.map_or(1.0, |it| it.p + f64::from(metric.badness(it.value) >= 0.0));
    let (rival, difference) = differences.into_iter().rev().max_by(|a, b| doubt(&a.1).total_cmp(&doubt(&b.1)))?;
    Some((Finding::Recipes { rival: rival.clone(), difference }, is_clear))
}

impl Verdict {
    /// `None` unless two runs have the metric.
    pub fn of(runs: &[Run], sets: &[Vec<usize>], criteria: &Criteria) -> Option<Self> {
        let metric = criteria.best_metric(Run::problem_of(runs));
        let all = recipes(runs, sets, metric, criteria);
        let count = |recipes: &[Recipe]| recipes.iter().map(|recipe| recipe.seeds.len()).sum::<usize>();
        let images = usual_images(&all);
        let on_images =
            |recipe: &Recipe| Vec::from_iter(images.iter().flat_map(|&it| recipe.on(it)).map(|seed| seed.run));
        let compared = Vec::from_iter(all.iter().filter(|recipe| !on_images(recipe).is_empty()).cloned());
        let (leader, rivals) =
            compared.split_first().or(all.first().map(|best| (best, &[][..]))).filter(|_| count(&all) > 1)?;

        let (finding, mut is_clear) = match rivals.first() {
            None if all.len() == 1 => (Finding::OneRecipe, false),
            None => (Finding::Incomparable, false),
            Some(rival) if leader.seeds.len() == 1 => (Finding::Checkpoints { rival: rival.clone() }, false),
            Some(_) => over_seeds(leader, rivals, metric)?,
        };
        let own = on_images(leader);
        let other = match &finding {
            Finding::Recipes { rival, .. } | Finding::Checkpoints { rival } => on_images(rival).first().copied(),
            Finding::OneRecipe | Finding::Incomparable => own.get(1).copied(),
        };
        let pair = own.first().zip(other).and_then(|(&own, other)| Pair::of(runs, [own, other], metric, criteria));
        if matches!(finding, Finding::Checkpoints { .. }) {
            let difference = pair.as_ref().and_then(|pair| pair.difference);
            is_clear = difference.is_some_and(|it| it.favours_first(metric, count(rivals)));
        }
        Some(Self {
            metric,
            leader: leader.clone(),
            finding,
            is_clear,
            pair,
            compared: compared.len(),
            on_leaders_images: compared.iter().flat_map(on_images).collect(),
            left_out: count(&all) - count(&compared),
            is_provisional: runs.iter().any(Run::is_training),
            terms: None,
        })
    }
}

#[cfg(test)]
mod tests;
