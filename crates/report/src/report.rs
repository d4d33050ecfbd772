//! Some runs, named, grouped and judged.

use super::comparison::ranked;
use super::criteria::Criteria;
use super::naming::name_all;
use super::optimism::{Optimism, Readings};
use super::run::Run;
use super::seeds;
use super::unfinished::on_equal_terms;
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
        let (fair, terms) = on_equal_terms(&self.runs, &self.ranking);
        let verdict = Verdict::of(&fair, &self.ranking, self.criteria).map(|verdict| Verdict { terms, ..verdict });
        let rivals = match &verdict {
            Some(verdict) if verdict.left_out > 0 && verdict.compared < 2 => Vec::new(),
            Some(verdict) => verdict.on_leaders_images.iter().map(|&index| &self.runs[index]).collect(),
            None => Vec::from_iter(&self.runs),
        };
        let optimism = Optimism::of(&rivals, self.criteria.best_metric(Run::problem_of(&self.runs)), readings);
        let has_other_images =
            |run: &Run| run.images().is_some_and(|it| rivals.first().and_then(|run| run.images()) != Some(it));
        let is_of_one_set = self.runs.iter().any(has_other_images);
        self.optimism = optimism.map(|optimism| Optimism { is_of_one_set, ..optimism });
        self.verdict = verdict;
    }

    /// The verdict, and what qualifies it.
    pub fn sentences(&self) -> Vec<String> {
        let of_verdict = self.verdict.iter().flat_map(|verdict| verdict.sentences(&self.runs));
        let leader = self.verdict.as_ref().map(|verdict| verdict.leader.seeds[0].run);
        let is_outranked = leader.zip(self.ranking.first()).is_some_and(|(leader, first)| !first.contains(&leader));
        let of_target = self.criteria.target.filter(|_| is_outranked);
        let of_target =
            of_target.map(|target| format!("Another comes first in the ranking, which is by the time to {target}."));
        of_verdict.chain(of_target).chain(self.optimism.map(|optimism| optimism.sentence())).collect()
    }

    /// The indices of the runs that have rows, in the ranking's order.
    pub(crate) fn by_rank(&self) -> impl Iterator<Item = usize> {
        self.ranking.iter().flatten().copied().filter(|&index| !self.runs[index].points.is_empty())
    }
}
