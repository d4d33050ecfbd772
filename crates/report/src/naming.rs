//! Naming runs by what differs between them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use dawnwatch_core::run::hyperparameters::{Hyperparameters, Settings};

use super::phrases::printable;
use super::run::{Names, Run};

/// Beyond these, a setting is in a name only if it tells more runs apart.
const SETTINGS_ALWAYS_NAMED: usize = 3;
const OUR_TRAINER: &str = "dawnwatch";

/// The last `count` names of a path.
fn tail(path: &str, count: usize) -> String {
    let names = Vec::from_iter(path.split(['/', '\\']).filter(|name| !name.is_empty()));
    names[names.len().saturating_sub(count)..].join("/")
}

fn folder_names(runs: &[Run]) -> Vec<String> {
    let tails = |path: &str| {
        let mut tails = Vec::from_iter((1..=path.split(['/', '\\']).count()).map(|count| tail(path, count)));
        tails.dedup();
        tails
    };
    let mut uses = HashMap::<String, usize>::new();
    for whole in HashSet::<String>::from_iter(runs.iter().map(|run| tail(&run.path, usize::MAX))) {
        tails(&whole).into_iter().for_each(|tail| *uses.entry(tail).or_default() += 1);
    }
    let shortest = |path: &str| tails(path).into_iter().find(|tail| uses.get(tail) == Some(&1));
    runs.iter().map(|run| shortest(&run.path).unwrap_or_else(|| tail(&run.path, usize::MAX))).collect()
}

/// One setting's value in each of a trainer's runs.
struct Column<'a> {
    key: &'a str,
    values: Vec<Option<String>>,
}

impl Column<'_> {
    fn kinds(&self) -> usize {
        HashSet::<_>::from_iter(&self.values).len()
    }

    /// Each hash becomes a number, as in `#2`.
    fn numbered(mut self) -> Self {
        let mut numbers = HashMap::new();
        for value in self.values.iter_mut().flatten() {
            let next = numbers.len() + 1;
            *value = format!("#{}", numbers.entry(value.clone()).or_insert(next));
        }
        self
    }
}

/// Those that vary, the most varied first.
fn columns<'a>(runs: &[&'a Hyperparameters], part: fn(&Hyperparameters) -> &Settings) -> Vec<Column<'a>> {
    let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| part(run).keys()));
    let varies = |key: &&String| runs.iter().any(|run| part(run).get(*key) != part(runs[0]).get(*key));
    let column = |key: &'a String| Column { key, values: runs.iter().map(|run| part(run).get(key).cloned()).collect() };
    let mut columns = Vec::from_iter(keys.into_iter().filter(varies).map(column));
    columns.sort_by_cached_key(|column| Reverse(column.kinds()));
    columns
}

/// Adds each column to the runs' words, if it is among the first `always` or tells more of them apart.
fn add_words(words: &mut Vec<Vec<String>>, columns: &[Column], always: usize) {
    let kinds = |words: &[Vec<String>]| HashSet::<_>::from_iter(words).len();
    for (place, Column { key, values }) in columns.iter().enumerate() {
        let mut longer = words.clone();
        longer
            .iter_mut()
            .zip(values)
            .for_each(|(words, value)| words.extend(value.iter().map(|it| format!("{key}={it}"))));
        if place < always || kinds(&longer) > kinds(words) {
            *words = longer;
        }
    }
}

/// Of one trainer's runs. `prefix` comes before the settings.
fn names_by_settings(runs: &[&Hyperparameters], prefix: Option<&str>) -> Vec<Names> {
    let (shown, seeds) = (columns(runs, |run| &run.shown), columns(runs, |run| &run.seeds));
    let hidden = Vec::from_iter(columns(runs, |run| &run.hidden).into_iter().map(Column::numbered));
    let mut words = vec![Vec::from_iter(prefix.map(String::from)); runs.len()];
    add_words(&mut words, &shown, SETTINGS_ALWAYS_NAMED);
    add_words(&mut words, &hidden, 0);
    let recipes = Vec::from_iter(words.iter().map(|words| words.join(" ")));
    add_words(&mut words, &seeds, 1);
    let names = |(place, (recipe, words)): (usize, (String, Vec<String>))| {
        let value = |column: &Column| Some((column.key.to_owned(), column.values[place].clone()?));
        let settings = shown.iter().chain(&seeds).filter_map(value).collect();
        Names { folder: String::new(), recipe, title: words.join(" "), settings }
    };
    recipes.into_iter().zip(words).enumerate().map(names).collect()
}

/// A label that is another in every run is only a name.
fn take_shared_labels_for_settings(runs: &mut [Run]) {
    let mut seen = HashSet::new();
    let labels = runs.iter().flat_map(|run| &run.hyperparameters.labels);
    let shared = BTreeSet::from_iter(labels.filter(|label| !seen.insert(*label)).map(|(key, _)| key.clone()));
    for run in runs {
        shared.iter().for_each(|key| run.hyperparameters.take_for_setting(key));
    }
}

pub fn name_all(runs: &mut [Run]) {
    take_shared_labels_for_settings(runs);
    let mut by_trainer = BTreeMap::<String, Vec<usize>>::new();
    for (index, run) in runs.iter_mut().enumerate() {
        run.names = Names::default();
        if !run.hyperparameters.is_empty() && !run.points.is_empty() {
            by_trainer
                .entry(run.basis().map_or(OUR_TRAINER, |basis| &basis.trainer).to_owned())
                .or_default()
                .push(index);
        }
    }
    // Trainers have other names for their settings, so each one's runs are only compared with each other.
    for (trainer, indices) in &mut by_trainer.clone() {
        indices.sort_by_key(|&index| (runs[index].path.len(), &runs[index].path));
        let settings = Vec::from_iter(indices.iter().map(|&index| &runs[index].hyperparameters));
        let prefix = (by_trainer.len() > 1).then(|| trainer.split('\'').next().unwrap_or_default());
        let names = names_by_settings(&settings, prefix);
        indices.iter().zip(names).for_each(|(&index, names)| runs[index].names = names);
    }
    let mut uses = HashMap::<String, usize>::new();
    runs.iter().for_each(|run| *uses.entry(run.names.title.clone()).or_default() += 1);
    let folders = folder_names(runs);
    for (Run { names, .. }, folder) in runs.iter_mut().zip(folders) {
        names.folder = printable(&folder);
        match uses[&names.title] {
            _ if names.title.is_empty() => names.title = names.folder.clone(),
            1 => {}
            _ => names.title += &format!(" ({})", names.folder),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::point::Point;

    #[test]
    fn a_run_is_named_by_as_little_of_its_path_as_tells_it_from_the_others() {
        let paths = ["/home/me/a/version_0", "/home/me/b/version_0/", "s3://secret/first", "s3://secret/first", "x"];
        let mut runs = paths.map(|path| Run { path: path.into(), ..Run::default() });
        name_all(&mut runs);
        assert_eq!(runs.map(|run| run.names.title), ["a/version_0", "b/version_0", "first", "first", "x"]);
    }

    #[test]
    fn a_name_is_a_setting_only_if_runs_share_it() {
        for (names, expected) in [(["a1", "a2", "b1"], "seed=3"), (["vit", "vit", "resnet"], "name=resnet seed=3")] {
            let mut runs = [1, 2, 3].map(|seed| {
                let hyperparameters = Hyperparameters::of_json(&json!({"name": names[seed - 1], "seed": seed}));
                Run { hyperparameters, points: vec![Point::default()], ..Run::default() }
            });
            name_all(&mut runs);
            assert_eq!(runs[2].names.title, expected);
        }
    }

    #[test]
    fn only_settings_that_vary_are_named_and_a_path_only_by_a_number() {
        let mut runs = [("a", 0.1, 1, "/x"), ("b", 0.1, 2, "/x"), ("c", 0.2, 1, "/x"), ("d", 0.2, 1, "/y")].map(
            |(path, lr, seed, init)| {
                let record = json!({"lr": lr, "seed": seed, "init": init, "epochs": 3, "output": path});
                let (hyperparameters, points) = (Hyperparameters::of_json(&record), vec![Point::default()]);
                Run { path: path.into(), hyperparameters, points, ..Run::default() }
            },
        );
        name_all(&mut runs[..3]);
        assert_eq!(
            Vec::from_iter(runs[..3].iter().map(|run| &run.names.title)),
            ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=0.2 seed=1"]
        );
        name_all(&mut runs[2..]);
        assert_eq!([&runs[2].names.title, &runs[3].names.title], ["init=#1", "init=#2"]);
    }
}
