//! Some runs, named, grouped and judged.

use super::comparison::ranked;
use super::criteria::Criteria;
use super::naming::name_all;
use super::optimism::{Optimism, Readings};
use super::run::Run;
use super::seeds;
use super::verdict::Verdict;

pub struct Report<'a> {
    /// In the order given.
    pub runs: Vec<Run>,
    pub criteria: &'a Criteria,
    /// The indices of each set of runs that differ only in their seed or fold, the winner first.
    pub ranking: Vec<Vec<usize>>,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) optimism: Option<Optimism>,
}

impl<'a> Report<'a> {
    /// Only with names and ranks, which need no logits.
    pub fn new(mut runs: Vec<Run>, criteria: &'a Criteria) -> Self {
        name_all(&mut runs);
        let ranking = ranked(seeds::sets(&runs), &runs, criteria);
        Self { runs, criteria, ranking, verdict: None, optimism: None }
    }

    /// Adds the verdict.
    pub fn judge(&mut self, readings: &mut Readings) {
        let verdict = Verdict::of(&self.runs, &self.ranking, self.criteria);
        let rivals = match &verdict {
            Some(verdict) if verdict.left_out > 0 && verdict.compared < 2 => Vec::new(),
            Some(verdict) => verdict.on_leaders_images.iter().map(|&index| &self.runs[index]).collect(),
            None => Vec::from_iter(&self.runs),
        };
        self.optimism = Optimism::of(&rivals, self.criteria.best_metric(Run::problem_of(&self.runs)), readings);
        self.verdict = verdict;
    }

    /// The verdict, and what qualifies it.
    pub fn sentences(&self) -> Vec<String> {
        let of_verdict = self.verdict.iter().flat_map(|verdict| verdict.sentences(&self.runs));
        of_verdict.chain(self.optimism.map(|optimism| optimism.sentence())).collect()
    }

    /// The indices of the runs that have rows, in the ranking's order.
    pub(crate) fn by_rank(&self) -> impl Iterator<Item = usize> {
        self.ranking.iter().flatten().copied().filter(|&index| !self.runs[index].points.is_empty())
    }
}
